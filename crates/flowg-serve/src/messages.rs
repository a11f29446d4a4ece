//! The fields of a request that shape a chat's prompt.

use std::collections::BTreeMap;

use flowg_llm::{Ending, Json, LanguageModel, Message};
use serde_json::value::RawValue;

use crate::fields::Fields;
use crate::refusal::Checked;

const MAX_MESSAGES: usize = 4096;
/// Fields of a message that templates read under several names, or not at all since the model has no use for them.
const OPTIONAL: [&str; 6] = ["name", "reasoning", "reasoning_content", "thinking", "tool_call_id", "tool_name"];
/// What clients keep in a message for themselves, or for a provider's cache.
const HARMLESS: &[&str] = &["annotations", "cache_control", "id", "metadata", "prompt_cache_breakpoint", "status"];

/// A chat, and the model with the template's variables set.
pub(crate) struct Conversation {
    pub(crate) model: LanguageModel,
    pub(crate) messages: Vec<Message>,
    pub(crate) ending: Ending,
}

fn content(message: &mut Fields<'_>, role: &str) -> Checked<String> {
    const KIND: &str = "text, or a list of parts of text";
    let Some(given) = message.take::<&RawValue>("content", KIND)? else {
        return if role == "assistant" { Ok(String::new()) } else { Err(message.refusal("content", "is missing")) };
    };
    let Ok(parts) = serde_json::from_str::<Vec<&RawValue>>(given.get()) else {
        return serde_json::from_str(given.get()).map_err(|_| message.refusal("content", format!("must be {KIND}")));
    };
    let mut texts = Vec::new();
    for (index, part) in parts.into_iter().enumerate() {
        let mut part = message.child(&format!("content[{index}]"), part)?;
        if let Some(kind) =
            part.text("type")?.filter(|kind| !["text", "input_text", "output_text"].contains(&kind.as_str()))
        {
            return Err(part.refusal("type", format!("is {kind:.40}, and only text is supported")));
        }
        texts.push(part.text("text")?.ok_or_else(|| part.refusal("text", "is missing"))?);
        part.pass(HARMLESS);
        part.finish(&[])?;
    }
    Ok(texts.join("\n"))
}

/// Any further field goes to a template that names it.
fn message(mut fields: Fields<'_>, template: &str) -> Checked<Message> {
    let role = fields.checked("role", "system, developer, user, assistant or tool", |role: String| match &*role {
        "developer" => Some("system".into()),
        "system" | "user" | "assistant" | "tool" => Some(role),
        _ => None,
    })?;
    let role = role.ok_or_else(|| fields.refusal("role", "is missing"))?;
    if role == "tool" && !template.contains("tool") {
        return Err(fields.refusal("role", "is tool, and the model's chat template knows no tools"));
    }
    let mut message = Message::new(&role, content(&mut fields, &role)?);
    if template.contains("tool_calls") {
        let calls = fields.take::<Vec<Json>>("tool_calls", "a list")?.filter(|calls| !calls.is_empty());
        if let Some(calls) = calls.map(Json::from_iter) {
            message =
                message.with_field("tool_calls", calls.with_parsed_arguments(|text| serde_json::from_str(text).ok()));
        }
    }
    let is_named = |name: &str| {
        [format!(".{name}"), format!("'{name}'"), format!("\"{name}\"")].iter().any(|form| template.contains(form))
    };
    for name in fields.names().into_iter().filter(|name| OPTIONAL.contains(&name.as_str()) || is_named(name)) {
        if let Some(value) = fields.take(&name, "less deeply nested")? {
            message = message.with_field(name, value);
        }
    }
    fields.pass(HARMLESS);
    // The last message of the assistant is continued in any case.
    let continues: &[&str] = if role == "assistant" { &["true", "false"] } else { &["false"] };
    fields.finish(&[("partial", continues), ("prefix", continues)]).map(|()| message)
}

fn ending(body: &mut Fields<'_>, stated: Option<bool>, last: &Message) -> Checked<Ending> {
    let opens = body.flag("add_generation_prompt")?.or(stated);
    let continues = body.flag("continue_final_message")?.unwrap_or(last.role == "assistant" && opens.is_none());
    match (continues, opens) {
        (true, Some(true)) => Err(body.refusal("continue_final_message", "cannot go with \"add_generation_prompt\"")),
        (true, _) => Ok(Ending::InsideMessage),
        (false, Some(false)) => Ok(Ending::AfterMessage),
        (false, _) => Ok(Ending::NewAnswer),
    }
}

/// The variables that fields of their own stand for. A template that would not heed one is a reason to refuse it.
fn implied_variables(body: &mut Fields<'_>, template: &str) -> Checked<BTreeMap<String, Json>> {
    let mut variables = BTreeMap::new();
    let unheeded = |body: &Fields<'_>, name| Err(body.refusal(name, "is not supported by the model's chat template"));
    let (has_switch, has_levels) = (template.contains("enable_thinking"), template.contains("reasoning_effort"));
    let mut switches = Vec::new();
    match body.text("reasoning_effort")? {
        Some(level) if level == "none" && (has_switch || !has_levels) => switches.push(("reasoning_effort", false)),
        Some(level) if has_levels => _ = variables.insert("reasoning_effort".into(), level.as_str().into()),
        Some(_) => return unheeded(body, "reasoning_effort"),
        None => {}
    }
    for name in ["think", "enable_thinking"] {
        switches.extend(body.flag(name)?.map(|thinks| (name, thinks)));
    }
    for (name, thinks) in switches {
        // Without a switch, a model thinks if its template knows of thinking.
        if !has_switch && thinks != template.contains("think") {
            return unheeded(body, name);
        }
        variables.insert("enable_thinking".into(), thinks.into());
    }
    if let Some(documents) = body.take::<Vec<Json>>("documents", "a list")?.filter(|documents| !documents.is_empty()) {
        if !template.contains("documents") {
            return unheeded(body, "documents");
        }
        variables.insert("documents".into(), Json::from_iter(documents));
    }
    Ok(variables)
}

impl Conversation {
    pub(crate) fn read(body: &mut Fields<'_>, model: &LanguageModel) -> Checked<Self> {
        let (template, kind) =
            (model.chat_template().unwrap_or_default(), format!("a list of 1 to {MAX_MESSAGES} messages"));
        let listed = body
            .checked("messages", &kind, |all: Vec<&RawValue>| (1..=MAX_MESSAGES).contains(&all.len()).then_some(all))?;
        let listed = listed.ok_or_else(|| body.refusal("messages", format!("must be {kind}")))?;
        let read = |(index, one)| message(body.child(&format!("messages[{index}]"), one)?, template);
        let messages = listed.into_iter().enumerate().map(read).collect::<Checked<Vec<_>>>()?;

        let mut variables = implied_variables(body, template)?;
        variables.extend(body.take::<BTreeMap<String, Json>>("chat_template_kwargs", "an object")?.unwrap_or_default());
        if variables.contains_key("messages") {
            return Err(body.refusal("chat_template_kwargs", "cannot set \"messages\""));
        }
        let stated = variables.remove("add_generation_prompt").map(|opens| opens == true.into());
        let ending = ending(body, stated, &messages[messages.len() - 1])?;
        let model =
            variables.into_iter().fold(model.clone(), |model, (name, value)| model.with_template_variable(name, value));
        Ok(Self { model, messages, ending })
    }
}
