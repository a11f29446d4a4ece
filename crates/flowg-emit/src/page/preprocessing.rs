//! How a model wants its images and sound, as far as its files say. The page marks all else as assumed.

use std::collections::BTreeMap;

use serde::Serialize;
use serde_json::Value;

use super::Properties;

/// Pillow's filters, by its numbers for them.
const FILTERS: [&str; 4] = ["nearest", "lanczos", "bilinear", "bicubic"];
/// The steps of a `preprocessor_config.json` that the page takes, or that do not touch its input.
const KNOWN_STEPS: [&str; 8] = [
    "do_center_crop",
    "do_convert_annotations",
    "do_convert_rgb",
    "do_flip_channel_order",
    "do_normalize",
    "do_reduce_labels",
    "do_rescale",
    "do_resize",
];
/// Steps whose names do not start with `do_`.
const OTHER_STEPS: [&str; 3] = ["include_top", "keep_aspect_ratio", "rescale_offset"];
/// From this size on, ConvNeXt's processor stretches and does not crop.
const UNCROPPED_SIZE: f64 = 384.0;

#[derive(Clone, Serialize)]
struct Stated {
    value: Value,
    source: &'static str,
}

#[derive(Clone, Default, Serialize)]
pub(super) struct Settings {
    stated: BTreeMap<&'static str, Stated>,
    /// The steps that the files ask for and the page does not take.
    omitted: Vec<String>,
}

/// A number, or a list of them.
fn numbers(value: &Value) -> Option<Vec<f64>> {
    value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice).iter().map(Value::as_f64).collect()
}

/// The height and width in a `size` or a `crop_size`.
fn sides(size: &Value) -> Option<(f64, f64)> {
    let square = size.as_f64().or(size["shortest_edge"].as_f64());
    size["height"].as_f64().or(square).zip(size["width"].as_f64().or(square))
}

impl Settings {
    /// The first source to state a setting holds.
    fn state(&mut self, source: &'static str, key: &'static str, value: Option<impl Into<Value>>) {
        if let Some(value) = value {
            self.stated.entry(key).or_insert(Stated { value: value.into(), source });
        }
    }

    pub(super) fn add_onnx(&mut self, properties: &Properties) {
        const SOURCE: &str = "the model's metadata";
        let text = |keys: &[&str]| {
            let found = properties.iter().find(|(key, _)| keys.iter().any(|own| own.eq_ignore_ascii_case(key)));
            found.map(|(_, value)| value.to_ascii_lowercase())
        };
        let listed = |keys: &[&str]| {
            let text = text(keys)?;
            let words = text.split(|c: char| "[](),".contains(c) || c.is_whitespace()).filter(|word| !word.is_empty());
            words.map(|word| word.parse().ok()).collect::<Option<Vec<f64>>>()
        };
        self.state(SOURCE, "mean", listed(&["image_mean", "mean"]));
        self.state(SOURCE, "deviation", listed(&["image_std", "std"]));
        self.state(SOURCE, "rate", listed(&["sampling_rate", "sample_rate"]));

        // ONNX's own keys for images.
        let order = text(&["Image.BitmapPixelFormat"]).map(|format| if format == "bgr8" { "BGR" } else { "RGB" });
        self.state(SOURCE, "order", order);
        let (white, middle) = match text(&["Image.NominalPixelRange"]).as_deref() {
            Some("nominalrange_0_255") => (255, 0),
            Some("normalized_0_1") => (1, 0),
            Some("normalized_1_1") => (2, 1),
            _ => return,
        };
        self.state(SOURCE, "white", Some(white));
        self.state(SOURCE, "mean", Some(middle));
        self.state(SOURCE, "deviation", Some(1));
    }

    /// Reads the settings of an image processor or a feature extractor of Transformers.
    pub(super) fn add_preprocessor(&mut self, config: &Value) {
        const SOURCE: &str = "preprocessor_config.json";
        let is_step = |key: &str| key.starts_with("do_") && !KNOWN_STEPS.contains(&key) || OTHER_STEPS.contains(&key);
        let asked = config.as_object().into_iter().flatten().filter(|(key, value)| is_step(key) && **value == true);
        self.omitted.extend(asked.map(|(key, _)| key.clone()));

        if let Some(rate) = config["sampling_rate"].as_f64() {
            // A larger feature is a spectrogram, which is no input for samples.
            if config["feature_size"].as_u64().is_none_or(|size| size == 1) {
                self.state(SOURCE, "rate", Some(rate));
                let levels =
                    config["do_normalize"].as_bool().map(|does| if does { "standardized" } else { "unchanged" });
                self.state(SOURCE, "samples", levels);
            }
            return;
        }

        let (mean, deviation) = match config["do_normalize"] == false {
            true => (Some(vec![0.0]), Some(vec![1.0])),
            false => (numbers(&config["image_mean"]), numbers(&config["image_std"])),
        };
        // Files from before `rescale_factor` have a mean for levels from 0 to 1.
        let white = config["rescale_factor"].as_f64().map(|factor| 255.0 * factor).or(mean.as_ref().map(|_| 1.0));
        self.state(SOURCE, "white", if config["do_rescale"] == false { Some(255.0) } else { white });
        self.state(
            SOURCE,
            "order",
            config["do_flip_channel_order"].as_bool().map(|flips| if flips { "BGR" } else { "RGB" }),
        );
        self.state(SOURCE, "order", mean.as_ref().map(|_| "RGB"));
        self.state(SOURCE, "mean", mean);
        self.state(SOURCE, "deviation", deviation);
        self.state(
            SOURCE,
            "filter",
            config["resample"].as_u64().and_then(|filter| FILTERS.get(filter as usize).copied()),
        );
        if config["do_resize"] != false {
            self.add_geometry(SOURCE, config);
        }
    }

    fn add_geometry(&mut self, source: &'static str, config: &Value) {
        let size = &config["size"];
        let Some(resized) = sides(size) else { return };
        let crop = sides(&config["crop_size"]).filter(|_| config["do_center_crop"] == true);
        let by_edge = !size["shortest_edge"].is_null();
        let (fit, kept) = match (crop, config["crop_pct"].as_f64()) {
            // Whether a bare number is a square or the shorter side depends on the processor's class.
            (Some((height, _)), _) if size.is_number() => (None, height / resized.0),
            (Some((height, _)), _) => (Some(if by_edge { "crop" } else { "stretch" }), height / resized.0),
            (None, Some(kept)) if resized.0 < UNCROPPED_SIZE => (Some("crop"), kept),
            // The size follows the image's proportions.
            (None, None) if by_edge => return,
            (None, _) => (Some("stretch"), 1.0),
        };
        let (height, width) = crop.unwrap_or(resized);
        self.state(source, "fit", fit);
        self.state(source, "kept", Some(kept));
        self.state(source, "height", Some(height));
        self.state(source, "width", Some(width));
    }

    /// Reads the `pretrained_cfg` of a model of timm.
    pub(super) fn add_timm(&mut self, config: &Value) {
        const SOURCE: &str = "config.json";
        let Some(mean) = numbers(&config["mean"]) else { return };
        self.state(SOURCE, "white", Some(1));
        self.state(SOURCE, "order", Some("RGB"));
        self.state(SOURCE, "mean", Some(mean));
        self.state(SOURCE, "deviation", numbers(&config["std"]));
        self.state(SOURCE, "filter", config["interpolation"].as_str().filter(|name| FILTERS.contains(name)));
        let fit = match config["crop_mode"].as_str() {
            None | Some("center") => Some("crop"),
            Some("squash") => Some("stretch"),
            Some(_) => None,
        };
        self.state(SOURCE, "fit", fit);
        self.state(SOURCE, "kept", config["crop_pct"].as_f64());
        self.state(SOURCE, "height", config["input_size"][1].as_f64());
        self.state(SOURCE, "width", config["input_size"][2].as_f64());
    }
}
