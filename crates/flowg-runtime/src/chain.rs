//! A chain of stages that Rust puts together. It becomes a Lux program, and so one graph.

use std::path::Path;

use flowg_ir::{Bindings, Tensor, Type};
use flowg_lux::Source;

use crate::{Call, Device, Error, Model, Monitor, Receipt, Result, Session};

/// Registers, and the stages and kernels that work on them.
///
/// ```
/// use flowg_ir::Tensor;
///
/// let mut chain = flowg_runtime::Chain::boot("auto")?;
/// chain.write("x", Tensor::from_f32([2], &[3.0, 4.0])?)?;
/// chain.stage("stage grow(inbox, by) { inbox * by } regulate { }", &["x"], "x", &[("by", 2.0)])?;
/// let mut built = chain.build()?;
/// built.execute()?;
/// assert_eq!(built.read("x")?.to_f32(), [6.0, 8.0]);
/// assert_eq!(built.monitor()?.poll("grow").map(|header| header.max_abs), Some(8.0));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Chain {
    device: Box<dyn Device>,
    registers: Vec<(String, Tensor)>,
    declarations: Vec<String>,
    steps: Vec<String>,
}

/// A [`Chain`] that is recorded on its device. Its registers stay there from one execution to the next.
pub struct BuiltChain {
    call: Call,
    session: Box<dyn Session>,
    registers: Vec<(String, Type)>,
}

fn word(name: &str) -> Result<&str> {
    let is_name = name.starts_with(char::is_alphabetic) && name.chars().all(|c| c.is_alphanumeric() || c == '_');
    is_name.then_some(name).ok_or_else(|| Error::Input(format!("{name:?} is no name: it needs letters, digits or `_`")))
}

fn number(value: f64) -> String {
    format!("{value:?}").replace("NaN", "nan")
}

impl Chain {
    /// An empty chain for a device, named as for [`crate::select`].
    pub fn boot(device: &str) -> Result<Self> {
        Ok(Self { device: crate::select(device)?, registers: vec![], declarations: vec![], steps: vec![] })
    }

    /// Gives a register its type and its first value.
    pub fn write(&mut self, register: &str, value: Tensor) -> Result<&mut Self> {
        self.registers.retain(|(name, _)| name != register);
        self.registers.push((word(register)?.into(), value));
        Ok(self)
    }

    fn register(&self, name: &str) -> Option<&Tensor> {
        self.registers.iter().find(|(known, _)| known == name).map(|(_, value)| value)
    }

    fn step(&mut self, function: &str, inbox: &[&str], constants: Vec<String>, outbox: &str) -> Result<&mut Self> {
        let arguments = inbox.iter().map(|name| word(name).map(String::from)).chain(constants.into_iter().map(Ok));
        let arguments = arguments.collect::<Result<Vec<_>>>()?.join(", ");
        let keyword = if self.register(outbox).is_some() { "" } else { "let " };
        self.steps.push(format!("{keyword}{} = {function}({arguments})", word(outbox)?));
        Ok(self)
    }

    /// Adds a `stage`, written in Lux. It takes registers or earlier messages, and then its constants by name. Its result
    /// goes to the register `outbox` or, if there is none, becomes the message of that name.
    pub fn stage(&mut self, lux: &str, inbox: &[&str], outbox: &str, constants: &[(&str, f64)]) -> Result<&mut Self> {
        let name = lux.split('(').next().and_then(|head| head.split_whitespace().last()).unwrap_or_default();
        let constants = constants.iter().map(|&(name, value)| Ok(format!("{} = {}", word(name)?, number(value))));
        self.step(word(name)?, inbox, constants.collect::<Result<_>>()?, outbox)?;
        self.declarations.extend(Some(lux.to_owned()).filter(|lux| !self.declarations.contains(lux)));
        Ok(self)
    }

    /// Adds a `.spv` or WGSL kernel with a thread for each element of the register `outbox`. Its bindings are the inbox,
    /// then its constants as one array if it has any, then that register.
    pub fn kernel(
        &mut self,
        file: impl AsRef<Path>,
        inbox: &[&str],
        outbox: &str,
        constants: &[f32],
    ) -> Result<&mut Self> {
        let result =
            self.register(outbox).ok_or_else(|| Error::Input(format!("no register {outbox:?} is written")))?.ty();
        let constants = constants.iter().map(|&value| number(value.into())).collect::<Vec<_>>().join(", ");
        let constants = Vec::from_iter((!constants.is_empty()).then(|| format!("[{constants}]")));
        let parameters = (0..inbox.len() + constants.len()).map(|at| format!("p{at}")).collect::<Vec<_>>().join(", ");
        let file = file.as_ref().to_string_lossy().replace('\\', "\\\\").replace('"', "\\\"");
        let (name, file) = (format!("_kernel{}", self.steps.len()), file.replace('{', "{{").replace('}', "}}"));
        self.declarations.push(format!("kernel {name}({parameters}) -> {result} from \"{file}\""));
        self.step(&name, inbox, constants, outbox)
    }

    /// Compiles and loads it.
    pub fn build(&self) -> Result<BuiltChain> {
        let state = |(name, x): &(String, Tensor)| format!("state {name} = zeros({:?}, {})", x.shape(), x.dtype());
        let main = format!("fn main() {{\n{}\n}}", self.steps.join("\n"));
        let lines: Vec<_> = self.registers.iter().map(state).chain(self.declarations.clone()).chain([main]).collect();
        let call = Model::from_lux(Source::new("the chain", &lines.join("\n")))?.call("main", &[], &Bindings::new())?;
        let session = self.device.load(call.workload(), &mut |_, _| ())?;
        let registers = self.registers.iter().map(|(name, value)| (name.clone(), value.ty())).collect();
        let mut built = BuiltChain { call, session, registers };
        self.registers.iter().try_for_each(|(name, value)| built.write(name, value))?;
        Ok(built)
    }
}

impl BuiltChain {
    fn ty(&self, register: &str) -> Result<Type> {
        let found = self.registers.iter().find(|(name, _)| name == register).map(|(_, ty)| ty.clone());
        found.ok_or_else(|| Error::Input(format!("there is no register {register:?}")))
    }

    /// Replaces what a register holds.
    pub fn write(&mut self, register: &str, value: &Tensor) -> Result<()> {
        match self.ty(register)? {
            ty if ty == value.ty() => self.session.write_state(register, value.bytes()),
            ty => Err(Error::Input(format!("register {register:?} is {ty}, not {}", value.ty()))),
        }
    }

    /// A copy of what a register holds.
    pub fn read(&mut self, register: &str) -> Result<Tensor> {
        let ty = self.ty(register)?;
        Ok(Tensor::from_bytes(ty.dtype(), ty.eval(&Bindings::new())?, self.session.read_state(register)?)?)
    }

    /// Runs all stages, as one submit. It gives what a stage asks for, if one does.
    pub fn execute(&mut self) -> Result<Option<String>> {
        Ok(self.call.perform(&mut *self.session, &mut std::io::stdout())?.request)
    }

    /// See [`Call::control`].
    pub fn control(&mut self, name: &str, value: f64) -> Result<()> {
        self.call.control(&mut *self.session, name, value)
    }

    /// See [`Call::monitor`].
    pub fn monitor(&mut self) -> Result<Monitor> {
        self.call.monitor(&mut *self.session)
    }

    /// What the executions so far took.
    pub fn receipt(&self) -> Receipt {
        self.session.receipt()
    }
}
