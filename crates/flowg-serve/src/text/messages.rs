//! A chat as OpenAI's chat completions have it, with the fields of llama-server and vLLM that shape its prompt.

use flowg_llm::reply::Call;
use flowg_llm::{Ending, Json, Message};
use serde_json::Value;

use super::Served;
use super::conversation::{Conversation, MAX_MESSAGES};
use super::format::Format;
use super::images::Picture;
use super::tools::Toolset;
use crate::fields::Fields;
use crate::refusal::Checked;

/// Fields of a message that templates read under several names, or not at all since the model has no use for them.
const OPTIONAL: [&str; 5] = ["name", "reasoning", "reasoning_content", "thinking", "tool_name"];
/// Those that are read here, even if the template names them.
const OWN: [&str; 3] = ["content", "function_call", "tool_calls"];
/// What clients keep in a message or a part of one for themselves, or for a provider's cache.
#[rustfmt::skip]
pub(super) const HARMLESS: &[&str] = &[
    "annotations", "cache_control", "id", "logprobs", "metadata", "parsed", "parsed_arguments", "phase",
    "prompt_cache_breakpoint", "provider_specific_fields", "status",
];

fn picture(part: &mut Fields<'_>) -> Checked<Picture> {
    // A tower has one size for an image, so `detail` has no meaning.
    part.pass(&["detail"]);
    if let Some(url) = part.if_text("image_url")? {
        return Ok(Picture { field: part.place_of("image_url"), url });
    }
    let mut image = part.object("image_url")?;
    let picture = Picture { url: image.required_text("url")?, field: image.place_of("url") };
    image.pass(&["detail"]);
    image.finish(&[]).map(|()| picture)
}

/// Adds a field that is text, or a list of parts.
pub(super) fn content(chat: &mut Conversation<'_>, fields: &mut Fields<'_>, name: &str) -> Checked<()> {
    chat.add_text(&fields.if_text(name)?.unwrap_or_default());
    for mut part in fields.objects(name, MAX_MESSAGES)? {
        match part.text("type")?.as_deref() {
            None | Some("text" | "input_text" | "output_text") => chat.add_text(&part.required_text("text")?),
            Some("refusal") => chat.add_text(&part.required_text("refusal")?),
            Some("image_url" | "input_image") => {
                picture(&mut part).and_then(|picture| chat.add_image(&part, picture))?
            }
            Some(kind) => {
                return Err(part.refusal("type", format!("is {kind:.40}, and only text and images are supported")));
            }
        }
        part.pass(HARMLESS);
        part.finish(&[])?;
    }
    Ok(())
}

/// The `name` and the `arguments` of a function. Ollama's clients send those as an object.
pub(super) fn call(function: &mut Fields<'_>, id: String) -> Checked<Call> {
    let arguments = function.checked("arguments", "the text of a JSON object", |arguments| match arguments {
        Value::String(text) => Some(text),
        object => object.is_object().then(|| object.to_string()),
    })?;
    Ok(Call::new(id, function.required_text("name")?, arguments.unwrap_or_default()))
}

fn calls(chat: &mut Conversation<'_>, message: &mut Fields<'_>) -> Checked<()> {
    for mut one in message.objects("tool_calls", MAX_MESSAGES)? {
        one.checked("type", "function", |kind: String| (kind == "function").then_some(()))?;
        let id = one.text("id")?.unwrap_or_default();
        chat.add_call(message, "tool_calls", call(&mut one.object("function")?, id)?)?;
    }
    if message.has("function_call") {
        let call = call(&mut message.object("function_call")?, String::new())?;
        chat.add_call(message, "function_call", call)?;
    }
    Ok(())
}

/// Any further field goes to a template that names it.
fn message(chat: &mut Conversation<'_>, mut fields: Fields<'_>) -> Checked<()> {
    let role = fields.checked("role", "system, developer, user, assistant or tool", |role: String| match &*role {
        "developer" => Some("system".into()),
        "function" => Some("tool".into()),
        "system" | "user" | "assistant" | "tool" => Some(role),
        _ => None,
    })?;
    let role = role.ok_or_else(|| fields.refusal("role", "is missing"))?;
    if role != "assistant" && !fields.has("content") {
        return Err(fields.refusal("content", "is missing"));
    }
    let (mut message, template) = (Message::new(&role, ""), chat.template());
    if let Some(id) = fields.text("tool_call_id")? {
        message = message.with_call_id(id);
    }
    let is_named = |name: &str| {
        [format!(".{name}"), format!("'{name}'"), format!("\"{name}\"")].iter().any(|form| template.contains(form))
    };
    for name in fields.names() {
        if (OPTIONAL.contains(&&*name) || is_named(&name) && !OWN.contains(&&*name))
            && let Some(value) = fields.take(&name, "less deeply nested")?
        {
            message = message.with_field(name, value);
        }
    }
    if role == "tool" {
        chat.begin_result(&fields, "role", message)?
    } else {
        chat.begin(message)
    }
    content(chat, &mut fields, "content")?;
    if role == "assistant" {
        calls(chat, &mut fields)?;
    }
    fields.pass(HARMLESS);
    // The last message of the assistant is continued in any case.
    let continues: &[&str] = if role == "assistant" { &["true", "false"] } else { &["false"] };
    fields.finish(&[("partial", continues), ("prefix", continues)])
}

fn ending(chat: &mut Conversation<'_>, body: &mut Fields<'_>) -> Checked<Ending> {
    let stated = chat.variables.remove("add_generation_prompt").map(|opens| opens == true.into());
    let opens = body.flag("add_generation_prompt")?.or(stated);
    let continues = body.flag("continue_final_message")?.unwrap_or(chat.ends_in_answer() && opens.is_none());
    match (continues, opens) {
        (true, Some(true)) => Err(body.refusal("continue_final_message", "cannot go with \"add_generation_prompt\"")),
        (true, _) => Ok(Ending::InsideMessage),
        (false, Some(false)) => Ok(Ending::AfterMessage),
        (false, _) => Ok(Ending::NewAnswer),
    }
}

/// The variables that fields of their own stand for. A template that would not heed one is a reason to refuse it.
fn implied_variables(chat: &mut Conversation<'_>, body: &mut Fields<'_>) -> Checked<()> {
    if let Some(level) = body.text("reasoning_effort")? {
        chat.set_effort(body, "reasoning_effort", &level)?;
    }
    for name in ["think", "enable_thinking"] {
        if let Some(thinks) = body.flag(name)? {
            chat.set_thinking(body, name, thinks)?;
        }
    }
    if let Some(documents) = body.take::<Vec<Json>>("documents", "a list")?.filter(|documents| !documents.is_empty()) {
        if !chat.template().contains("documents") {
            return Err(body.refusal("documents", "is not supported by the model's chat template"));
        }
        chat.variables.insert("documents".into(), Json::from_iter(documents));
    }
    Ok(())
}

pub(super) fn read<'a>(body: &mut Fields<'_>, served: &'a Served) -> Checked<Conversation<'a>> {
    let mut chat = Conversation::new(served, Toolset::read(body)?, Format::read(body)?)?;
    for fields in body.objects("messages", MAX_MESSAGES)? {
        message(&mut chat, fields)?;
    }
    if chat.is_empty() {
        return Err(body.refusal("messages", format!("must be a list of 1 to {MAX_MESSAGES} messages")));
    }
    implied_variables(&mut chat, body)?;
    chat.read_variables(body)?;
    chat.ending = ending(&mut chat, body)?;
    chat.is_bare = match body.flag("add_special_tokens")? {
        Some(true) => return Err(body.refusal("add_special_tokens", "is not supported in a chat")),
        adds => adds.is_some(),
    };
    let is_plain = chat.toolset.tools.is_empty() && chat.format.is_none();
    let kinds = "auto or deepseek, or without tools and a format none";
    let is_raw = body.checked("reasoning_format", kinds, |kind: String| match &*kind {
        "auto" | "deepseek" => Some(false),
        "none" if !served.syntax.has_reasoning() => Some(false),
        "none" if is_plain => Some(true),
        _ => None,
    })?;
    chat.is_raw = is_raw == Some(true);
    Ok(chat)
}
