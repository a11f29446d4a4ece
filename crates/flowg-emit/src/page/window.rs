//! The page of a Lux program that has widgets. `flowg-serve` serves the same files for `flowg run --ui`.

use flowg_ir::Module;
use serde_json::Value;

/// The scripts and the style of a window, by their names.
pub const WINDOW_FILES: &[(&str, &str)] = &[
    ("window.css", include_str!("../../web/window.css")),
    ("window.js", include_str!("../../web/window.js")),
    ("window-chain.js", include_str!("../../web/window-chain.js")),
    ("window-dom.js", include_str!("../../web/window-dom.js")),
    ("window-inputs.js", include_str!("../../web/window-inputs.js")),
    ("window-local.js", include_str!("../../web/window-local.js")),
    ("window-plots.js", include_str!("../../web/window-plots.js")),
    ("window-pointer.js", include_str!("../../web/window-pointer.js")),
    ("window-queue.js", include_str!("../../web/window-queue.js")),
    ("window-remote.js", include_str!("../../web/window-remote.js")),
    ("window-spell.js", include_str!("../../web/window-spell.js")),
    ("window-views.js", include_str!("../../web/window-views.js")),
];

/// The HTML of a window, with the script that links it to its program.
pub fn window_page(link: &'static str) -> String {
    include_str!("../../web/window.html").replace("{link}", link)
}

/// Whether it is a Lux program with widgets.
pub(super) fn has_widgets(module: &Module) -> bool {
    let effects = module.metadata().text("lux.effects").and_then(|text| serde_json::from_str::<Value>(text).ok());
    effects.is_some_and(|effects| effects["window"]["widgets"][0].is_object())
}

/// A window has nothing to give to the inputs of `main`, nor to those for the files that a program reads.
pub(super) fn has_inputs(module: &Module) -> bool {
    module.functions().iter().any(|function| !function.inputs().is_empty())
}
