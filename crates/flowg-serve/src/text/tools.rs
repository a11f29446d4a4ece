//! The tools that a request offers, and whether one must be called.

use flowg_llm::reply::{Choice, Tool};
use serde_json::{Map, Value, json};

use crate::fields::Fields;
use crate::refusal::Checked;

pub(super) const MAX_TOOLS: usize = 1024;

pub(super) struct Toolset {
    /// Those that may be called. With a `tool_choice` of none, the model is told of none.
    pub(super) tools: Vec<Tool>,
    pub(super) choice: Choice,
    pub(super) is_parallel: bool,
    /// The name of the field that lists them.
    pub(super) field: &'static str,
}

/// A function's definition. `schema` is the name of the field with that of its arguments.
pub(super) fn function(mut fields: Fields<'_>, schema: &str) -> Checked<Tool> {
    let name = fields.required_text("name")?;
    if !Tool::is_name(&name) {
        let rule = format!("must have 1 to {} letters, digits, underscores, hyphens or dots", Tool::LONGEST_NAME);
        return Err(fields.refusal("name", rule));
    }
    let mut parameters = fields.take::<Map<String, Value>>(schema, "a JSON schema")?.unwrap_or_default();
    if parameters.is_empty() {
        parameters.extend([("type".into(), "object".into()), ("properties".into(), json!({}))]);
    }
    let mut tool = Tool::new(name, parameters.into()).with_description(fields.text("description")?.unwrap_or_default());
    tool.is_strict = fields.flag("strict")? == Some(true);
    fields.pass(&["cache_control", "eager_input_streaming"]);
    let idle: &[(&str, &[&str])] =
        &[("allowed_callers", &["[\"direct\"]"]), ("async", &["false"]), ("defer_loading", &["false"])];
    fields.finish(idle).map(|()| tool)
}

/// A function as OpenAI lists it: with a `type`, and in a chat inside an object of its own.
fn unwrapped(mut fields: Fields<'_>) -> Checked<Fields<'_>> {
    if let Some(kind) = fields.text("type")?.filter(|kind| kind != "function") {
        return Err(fields.refusal("type", format!("is {kind:.40}, and only functions are supported")));
    }
    if !fields.has("function") {
        return Ok(fields);
    }
    let inner = fields.object("function")?;
    fields.pass(&["cache_control"]);
    fields.finish(&[]).map(|()| inner)
}

impl Toolset {
    /// Refuses two tools of one name.
    pub(super) fn new(body: &Fields<'_>, field: &'static str, tools: Vec<Tool>) -> Checked<Self> {
        let is_repeated = |&(index, tool): &(usize, &Tool)| tools[..index].iter().any(|other| other.name == tool.name);
        match tools.iter().enumerate().find(is_repeated) {
            Some((_, tool)) => Err(body.refusal(field, format!("has two tools with the name {}", tool.name))),
            None => Ok(Self { tools, choice: Choice::Auto, is_parallel: true, field }),
        }
    }

    /// `fields` has the mode under `name`.
    pub(super) fn set_mode(&mut self, fields: &Fields<'_>, name: &str, mode: &str) -> Checked<()> {
        match mode {
            "auto" => {}
            "none" => self.tools.clear(),
            "required" | "any" if self.tools.is_empty() => {
                return Err(fields.refusal(name, "needs a tool, and there is none"));
            }
            "required" | "any" => self.choice = Choice::Required,
            _ => return Err(fields.refusal(name, format!("is {mode:.40}, which is no way to choose a tool"))),
        }
        Ok(())
    }

    /// The `name` in `fields`, which must be that of a tool.
    pub(super) fn known_name(&self, fields: &mut Fields<'_>) -> Checked<String> {
        let name = fields.required_text("name")?;
        let is_known = self.tools.iter().any(|tool| tool.name == name);
        if is_known {
            Ok(name)
        } else {
            Err(fields.refusal("name", format!("is {name:.100}, and there is no such tool")))
        }
    }

    /// Keeps only the tools that a choice of the type `allowed_tools` lists.
    fn restrict(&mut self, mut fields: Fields<'_>) -> Checked<()> {
        let listed = fields.objects("tools", MAX_TOOLS)?.into_iter();
        let names = listed.map(|one| self.known_name(&mut unwrapped(one)?)).collect::<Checked<Vec<_>>>()?;
        self.tools.retain(|tool| names.contains(&tool.name));
        let mode = fields.required_text("mode")?;
        self.set_mode(&fields, "mode", &mode)?;
        fields.finish(&[])
    }

    fn read_choice(&mut self, body: &mut Fields<'_>, name: &str) -> Checked<()> {
        if let Some(mode) = body.if_text(name)? {
            return self.set_mode(body, name, &mode);
        } else if !body.has(name) {
            return Ok(());
        }
        let mut choice = body.object(name)?;
        if choice.has("mode") || choice.has("allowed_tools") {
            choice.pass(&["type"]);
            let inner = if choice.has("mode") { choice } else { choice.object("allowed_tools")? };
            return self.restrict(inner);
        }
        self.choice = Choice::Named(self.known_name(&mut unwrapped(choice)?)?);
        Ok(())
    }

    /// As OpenAI's APIs have them, or under the older names `functions` and `function_call`.
    pub(super) fn read(body: &mut Fields<'_>) -> Checked<Self> {
        let is_older = body.has("functions") && !body.has("tools");
        let [list, choice] = if is_older { ["functions", "function_call"] } else { ["tools", "tool_choice"] };
        let tools = body.objects(list, MAX_TOOLS)?.into_iter().map(|one| function(unwrapped(one)?, "parameters"));
        let mut toolset = Self::new(body, list, tools.collect::<Checked<_>>()?)?;
        toolset.read_choice(body, choice)?;
        toolset.is_parallel = body.flag("parallel_tool_calls")? != Some(false) && !is_older;
        Ok(toolset)
    }
}
