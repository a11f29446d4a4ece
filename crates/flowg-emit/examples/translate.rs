//! Takes WGSL files through naga to Metal's and Direct3D's languages, as wgpu does on macOS and Windows.

use std::error::Error;

use flowg_emit::WebProgram;
use naga::back::{hlsl, msl};
use naga::valid::{Capabilities, ValidationFlags, Validator};

fn translate(path: &str) -> Result<(), Box<dyn Error>> {
    let module = naga::front::wgsl::parse_str(WebProgram::for_naga(&std::fs::read_to_string(path)?))?;
    let capabilities = Capabilities::SUBGROUP | Capabilities::SHADER_FLOAT16;
    let info = Validator::new(ValidationFlags::all(), capabilities).validate(&module)?;

    let options = msl::Options { lang_version: (2, 3), ..Default::default() };
    let (_, written) = msl::write_string(&module, &info, &options, &Default::default())?;
    written.entry_point_names.into_iter().try_for_each(|name| name.map(drop))?;

    let (options, pipeline) =
        (hlsl::Options { shader_model: hlsl::ShaderModel::V6_4, ..Default::default() }, Default::default());
    let written = hlsl::Writer::new(String::new(), &options, &pipeline).write(&module, &info, None)?;
    Ok(written.entry_point_names.into_iter().try_for_each(|name| name.map(drop))?)
}

fn main() -> Result<(), String> {
    std::env::args().skip(1).try_for_each(|path| translate(&path).map_err(|cause| format!("{path}: {cause}")))
}
