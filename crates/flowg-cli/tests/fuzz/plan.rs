//! The folders of `--emit spirv`. Their plans are changed, given the right checksum, and loaded on Vulkan.
//!
//! None is run, since a kernel trusts its arguments. A mutant holds the plan's body and, behind it, its module's text.

use std::fs;
use std::path::Path;
use std::sync::OnceLock;

use fastrand::Rng;
use flowg_emit::{Output, Registry, Target};
use flowg_ir::{Bindings, Module};
use flowg_runtime::{Device, Model, Workload};

use crate::{File, Format, Reached, edge, graphs, pick, text};

pub(crate) const FORMAT: Format = Format { name: "plan", quick: 60, seeds, mutate, check };

#[rustfmt::skip]
const VALUES: &[&str] = &[
    "null", "[]", "{}", "true", "0", "\"\"", "\"N\"", "\"N*N*N*N\"", "\"1 / (N - N)\"", "\"-N\"", "18446744073709551615",
    "\"heap\"", "\"registers\"", "\"globals\"", "\"metrics\"", "\"control\"", "\"u8\"", "\"f64\"", "{\"start\":1,\"end\":0}",
];

fn emit(module: &Module, folder: &Path) -> Option<String> {
    Registry::new().find("spirv")?.emit(module, &Target::portable(), Output::Path(folder)).ok()?;
    let plan = fs::read_to_string(folder.join("plan.json")).unwrap();
    Some(plan.split_once("\"body\": ")?.1.lines().next()?.into())
}

fn seeds() -> Vec<File> {
    let scratch = tempfile::tempdir().unwrap();
    let seed = |module: Module| {
        let body = emit(&module, &scratch.path().join("seed.spirv")).filter(|body| body.len() < 12_000)?;
        Some(format!("{body}\0{}", module.to_text()).into())
    };
    graphs::modules()
        .into_iter()
        .filter_map(seed)
        .take(if crate::setting::<f64>("SECONDS").is_some() { 80 } else { 5 })
        .collect()
}

fn parts(file: &[u8]) -> (&[u8], &[u8]) {
    file.split_at(file.iter().rposition(|&byte| byte == 0).unwrap())
}

fn mutate(rng: &mut Rng, file: &[u8], seeds: &[File]) -> File {
    let ((body, module), (other, _)) = (parts(file), parts(&pick(rng, seeds)[..]));
    [&text::mutate(rng, body, other, VALUES), module].concat()
}

thread_local!(static VULKAN: OnceLock<Box<dyn Device>> = const { OnceLock::new() });

fn check(rng: &mut Rng, path: &Path) -> Reached {
    let file = fs::read(path).unwrap();
    let (body, module) = parts(&file);
    let folder = path.with_file_name(format!("{}.spirv", &blake3::hash(module).to_hex()[..16]));
    if !folder.exists() {
        emit(&Module::from_text(str::from_utf8(&module[1..]).unwrap()).unwrap(), &folder).unwrap();
    }
    let head =
        format!("{{\"format\": \"flowg-plan\", \"version\": 2, \"checksum\": \"{}\", \"body\": ", blake3::hash(body));
    fs::remove_file(folder.join("plan.json")).unwrap();
    fs::write(folder.join("plan.json"), [head.as_bytes(), body, b"}"].concat()).unwrap();

    let Ok(model) = Model::load(&folder) else { return Reached::Refused };
    let _ = (model.effects(), flowg_llm::LanguageModel::new(model.clone()));
    let mut workload = Workload::new(model.clone());
    for symbol in model.symbols() {
        workload = workload.fix(symbol.name(), if rng.u8(..8) > 0 { symbol.min().max(2) } else { edge(rng, 4) });
    }
    let workload = model.functions().iter().fold(workload, |workload, name| workload.expect(name, Bindings::new()));
    let loaded = VULKAN
        .with(|vulkan| vulkan.get_or_init(|| flowg_runtime::select("vulkan").unwrap()).load(&workload, &mut |_, _| ()));
    if loaded.is_ok() { Reached::Compiled } else { Reached::Accepted }
}
