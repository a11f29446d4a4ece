//! Parquet, images, sound and video, and pictures for the terminal.

use std::io::Cursor;

use flowg_io::table::{self, Options};
use flowg_io::{Graphics, Plot, Source, gif, image, video, wav};
use flowg_ir::{DType, Tensor};

use crate::{damage, written};

pub(crate) fn fixture(name: &str) -> Source {
    Source::map(&std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("../../fixtures/files").join(name)).unwrap()
}

fn levels(shape: &[usize], bytes: &[u8]) -> Tensor {
    Tensor::from_bytes(DType::U8, shape, bytes.to_vec()).unwrap()
}

fn assert_near(got: &Tensor, want: &[u8], by: u8) {
    assert!(
        got.elements() == want.len() && got.bytes().iter().zip(want).all(|(a, b)| a.abs_diff(*b) <= by),
        "{:?}",
        got.to_i32()
    );
}

#[test]
fn arrows_parquet_gives_the_table_of_the_same_csv() {
    let text = "name,count,price,sold,at,fresh\npear,1200,1.5,2024-01-31,2001-02-03 04:05:06.5,true\n,,-0.25,1969-12-31,,false";
    let expected = table::read(&Source::new("t.csv", text.as_bytes().to_vec()), &Options::new()).unwrap();
    assert_eq!(table::read(&fixture("arrow.parquet"), &Options::new()).unwrap(), expected);
    damage(&fixture("arrow.parquet"), |file| table::read(file, &Options::new()).is_ok());
}

#[test]
fn images_keep_their_levels() {
    for channels in [1, 3, 4] {
        let picture = levels(&[2, 3, channels], &Vec::from_iter((0..6 * channels).map(|at| 10 * at as u8)));
        let file = written("p.png", |path| image::write(path, &picture));
        assert_eq!(image::decode(&file).unwrap(), picture);
        damage(&file, |file| image::decode(file).is_ok());
    }
    let floats = Tensor::from_f32([1, 4], &[-1.0, 0.5, 2.0, f32::NAN]).unwrap();
    assert_eq!(
        image::decode(&written("p.png", |path| image::write(path, &floats))).unwrap().to_i32(),
        [0, 128, 255, 0]
    );
    let flat = [200, 100, 50].repeat(64);
    let file = written("p.JPG", |path| image::write(path, &levels(&[8, 8, 3], &flat)));
    assert_near(&image::decode(&file).unwrap(), &flat, 2);
    let error = image::write("p.png".as_ref(), &levels(&[1, 1, 5], &[0; 5])).unwrap_err();
    assert!(error.to_string().contains("1 to 4 channels, not u8[1, 1, 5]"));
}

#[test]
fn a_photograph_is_turned_upright() {
    // Stored 16 wide and 8 high with its left half black, and marked to be turned clockwise.
    let upright = image::decode(&fixture("turned.jpg")).unwrap();
    assert_eq!(upright.shape(), [16, 8, 1]);
    assert_near(&upright, &[[0; 64], [255; 64]].concat(), 2);
}

#[test]
fn an_animation_keeps_its_frames_and_rate() {
    let frames = levels(&[2, 1, 2, 3], &[255, 0, 0, 0, 255, 0, 0, 0, 255, 9, 9, 9]);
    let file = written("a.gif", |path| gif::write(path, &frames, 20.0));
    assert_eq!(gif::read(&file).unwrap(), (frames, 20.0));
    assert!(gif::read(&Source::new("a.gif", file.bytes()[..30].to_vec())).is_err());
}

#[test]
fn sound_runs_from_minus_one_to_one() {
    let sound = wav::read(&fixture("stereo.wav")).unwrap();
    let wav::Sound { samples, rate, .. } = &sound;
    assert_eq!((samples.shape(), samples.to_f32(), *rate), (&[2, 2][..], vec![-1.0, 0.5, 0.0, -0.25], 8000));
    assert_eq!(wav::read(&written("s.wav", |path| wav::write(path, &sound))).unwrap(), sound);
    damage(&fixture("stereo.wav"), |file| wav::read(file).is_ok());
}

fn frames(file: &Source) -> Result<Vec<Tensor>, flowg_io::Error> {
    video::Reader::new(file.name(), Box::new(Cursor::new(file.bytes().to_vec())))?.collect()
}

#[test]
fn video_has_the_colours_of_bt_601() {
    // The standard's codes for red, and then those for white.
    let stream = b"YUV4MPEG2 W3 H1 F30000:1001 C420jpeg\nFRAME\n\x51\x51\xeb\x5a\x80\xf0\x80";
    let file = Source::new("v.y4m", stream.to_vec());
    let colours = [255, 0, 0, 255, 0, 0, 255, 255, 255];
    assert_near(&frames(&file).unwrap()[0], &colours, 1);
    let ours = written("v.y4m", |path| {
        let mut writer = video::Writer::create(path, (25, 1))?;
        writer.push(&levels(&[1, 3, 3], &colours))?;
        assert!(writer.push(&levels(&[1, 1], &[0])).unwrap_err().to_string().contains("follows frames of [1, 3]"));
        writer.finish()
    });
    assert!(
        ours.bytes().starts_with(b"YUV4MPEG2 W3 H1 F25:1 ") && ours.bytes().ends_with(&stream[stream.len() - 13..])
    );
    let cut = Source::new("v.y4m", [&stream[..], b"FRAME\nab"].concat());
    assert!(frames(&cut).unwrap_err().to_string().starts_with("v.y4m: frame 2: it is cut short"));
    damage(&file, |file| frames(file).is_ok());
}

#[test]
fn a_terminal_gets_each_protocols_escapes() {
    let picture = levels(&[2, 1, 3], &[255, 0, 0, 0, 0, 255]);
    let shown = |graphics| flowg_io::show(&picture, graphics, 80).unwrap();
    assert_eq!(shown(Graphics::Blocks), "\x1b[38;2;255;0;0m\x1b[48;2;0;0;255m▀\x1b[0m\n");
    // Blue, colour 5, sets the second row of the band, and red, colour 180, the first.
    assert!(
        shown(Graphics::Sixel).starts_with("\x1bP0;1q\"1;1;1;2")
            && shown(Graphics::Sixel).ends_with("#5A$#180@$-\x1b\\\n")
    );
    assert!(shown(Graphics::Kitty).starts_with("\x1b_Ga=T,f=100,q=2,m=0;iVBORw0KGgo"));
    let wide = flowg_io::show(&levels(&[2, 500], &[0; 1000]), Graphics::Blocks, 40).unwrap();
    assert_eq!(wide.matches('▀').count(), 40);
}

#[test]
fn a_rising_line_is_drawn_from_the_lower_left_to_the_upper_right() {
    let chart = Plot::new().size(200, 100).draw(&[0.0, 1.0, 2.0], &[&[0.0, 5.0, f64::NAN]]).unwrap();
    let pixels = chart.bytes().as_chunks::<3>().0.iter().enumerate();
    let line: Vec<_> =
        pixels.filter(|(_, colour)| **colour == [0, 114, 178]).map(|(at, _)| (at % 200, at / 200)).collect();
    let (top, bottom) = (line[0], line[line.len() - 1]);
    assert!(top.1 < 15 && bottom.1 > 75 && bottom.0 < 45 && (90..125).contains(&top.0), "{top:?} {bottom:?}");
    for extreme in [f64::MAX, 1e-310, f64::INFINITY] {
        assert!(Plot::new().draw(&[extreme, -extreme], &[&[extreme, extreme]]).is_ok());
    }
    assert!(Plot::new().draw(&[0.0], &[&[]]).is_err());
}

/// The levels are those of torchvision's `resize`.
#[test]
fn an_image_is_resized_for_a_model_level_for_level() {
    let picture = levels(&[2, 7, 1], &Vec::from_iter((0..14).map(|at| (at * at * 37) as u8)));
    for (is_cubic, grey) in
        [(false, [48, 97, 103, 61, 117, 129, 74, 136, 155]), (true, [43, 99, 98, 58, 122, 128, 72, 144, 157])]
    {
        let expected = levels(&[3, 3, 3], grey.map(|level| [level; 3]).as_flattened());
        assert_eq!(flowg_io::resized(&picture, [3, 3], is_cubic).unwrap(), expected);
    }
}
