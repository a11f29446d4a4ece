//! The windows of convolutions and pools.

use flowg_ir::trace::window::Slide;
use flowg_ir::trace::{Result, Tracer};
use flowg_ir::{Dim, Window};

use crate::error::require;

/// A window with these lists. `pads` has all fronts, then all backs. A list that is all defaults is left out.
pub(crate) fn window(kernel: &[i64], strides: &[i64], dilations: &[i64], pads: &[i64]) -> Result<Window> {
    let rank = kernel.len();
    let is_sound = |(list, count, least): (&[i64], usize, i64)| {
        list.len() == count && list.iter().all(|value| (least..=i32::MAX.into()).contains(value))
    };
    require!(
        (1..=8).contains(&rank) && is_sound((kernel, rank, 1)),
        "{kernel:?} is not the shape of a window of 1 to 8 axes"
    );
    require!(
        [(strides, rank, 1), (dilations, rank, 1), (pads, 2 * rank, 0)].into_iter().all(is_sound),
        "strides {strides:?}, dilations {dilations:?} and pads {pads:?} do not suit a window of {kernel:?}"
    );
    let listed = |list: &[i64], default: i64| match list.iter().all(|&value| value == default) {
        true => vec![],
        false => list.iter().map(|&value| value as u32).collect(),
    };
    let window = Window::default().kernel(listed(kernel, 0)).pads(listed(pads, 0));
    Ok(window.strides(listed(strides, 1)).dilations(listed(dilations, 1)))
}

/// How a window slides over axes of these lengths, which are taken to have room for it.
pub(crate) fn slides(tracer: &Tracer, window: &Window, lengths: &[Dim]) -> Result<Vec<Slide>> {
    let slides = window.slides(lengths)?;
    for (slide, length) in slides.iter().zip(lengths).filter(|_| window.padding == flowg_ir::Padding::Explicit) {
        require!(tracer.assume(&(&slide.places - 1)), "a window of {} does not fit an axis of {length}", slide.reach());
    }
    Ok(slides)
}
