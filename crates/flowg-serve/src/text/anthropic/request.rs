//! A chat as Anthropic's API has it.

use flowg_llm::reply::{Call, Choice};
use flowg_llm::{Ending, Message};

use crate::fields::Fields;
use crate::refusal::Checked;
use crate::text::Served;
use crate::text::conversation::{Conversation, MAX_MESSAGES};
use crate::text::format::Format;
use crate::text::images::Picture;
use crate::text::tools::{self, MAX_TOOLS, Toolset};

/// What an answer shows of the model's reasoning.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Thinking {
    Hidden,
    /// Its blocks are there, without their text.
    Omitted,
    Shown,
}

fn toolset(body: &mut Fields<'_>) -> Checked<Toolset> {
    let mut tools = Vec::new();
    for mut tool in body.objects("tools", MAX_TOOLS)? {
        if let Some(kind) = tool.text("type")?.filter(|kind| kind != "custom") {
            return Err(tool.refusal("type", format!("is {kind:.40}, and only the client's own tools are supported")));
        }
        tools.push(tools::function(tool, "input_schema")?);
    }
    let (mut toolset, mut choice) = (Toolset::new(body, "tools", tools)?, body.object("tool_choice")?);
    match choice.text("type")?.as_deref() {
        Some("tool") => toolset.choice = Choice::Named(toolset.known_name(&mut choice)?),
        mode => toolset.set_mode(&choice, "type", mode.unwrap_or("auto"))?,
    }
    toolset.is_parallel = choice.flag("disable_parallel_tool_use")? != Some(true);
    choice.finish(&[]).map(|()| toolset)
}

fn picture(mut source: Fields<'_>) -> Checked<Picture> {
    let (name, prefix) = match &*source.required_text("type")? {
        "base64" => ("data", "data:;base64,"),
        "url" => ("url", ""),
        _ => return Err(source.refusal("type", "must be base64 or url")),
    };
    Ok(Picture { url: format!("{prefix}{}", source.required_text(name)?), field: source.place_of(name) })
}

fn document(chat: &mut Conversation<'_>, block: &mut Fields<'_>) -> Checked<()> {
    let mut source = block.object("source")?;
    source.checked("type", "text, since no other document is read", |kind: String| (kind == "text").then_some(()))?;
    for text in [block.text("title")?, block.text("context")?, Some(source.required_text("data")?)] {
        chat.add_text(&text.unwrap_or_default());
    }
    Ok(())
}

fn result(chat: &mut Conversation<'_>, block: &mut Fields<'_>) -> Checked<()> {
    let message = Message::new("tool", "").with_call_id(block.required_text("tool_use_id")?);
    chat.begin_result(block, "type", message)?;
    // Templates have no other way to say it.
    if block.flag("is_error")? == Some(true) {
        chat.add_text("Error:");
    }
    content(chat, block, "content", "tool")
}

fn block(chat: &mut Conversation<'_>, mut block: Fields<'_>, role: &str) -> Checked<()> {
    let kind = block.required_text("type")?;
    if kind != "tool_result" {
        chat.resume(role);
    }
    match (&*kind, role) {
        ("text", _) => {
            chat.add_text(&block.required_text("text")?);
            block.pass(&["citations", "parsed_output"]);
        }
        ("image", _) => picture(block.object("source")?).and_then(|picture| chat.add_image(&block, picture))?,
        ("document", _) => document(chat, &mut block)?,
        ("tool_result", "user") => result(chat, &mut block)?,
        ("thinking", "assistant") => chat.add_reasoning(&block.required_text("thinking")?),
        // Only Anthropic's own models can read it.
        ("redacted_thinking", "assistant") => block.pass(&["data"]),
        ("tool_use", "assistant") => {
            let input = block.take::<serde_json::Map<_, _>>("input", "an object")?.unwrap_or_default();
            let (id, name) = (block.required_text("id")?, block.required_text("name")?);
            let call = Call::new(id, name, serde_json::Value::from(input).to_string());
            chat.add_call(&block, "type", call)?;
        }
        _ => {
            return Err(
                block.refusal("type", format!("is {kind:.40}, which is not supported in a message of the {role}"))
            );
        }
    }
    block.pass(&["cache_control", "caller", "signature"]);
    block.finish(&[("citations", &["{\"enabled\":false}"])])
}

/// Adds a field that is text, or a list of blocks. Messages of one role in a row are one.
fn content(chat: &mut Conversation<'_>, fields: &mut Fields<'_>, name: &str, role: &str) -> Checked<()> {
    if let Some(text) = fields.if_text(name)?.filter(|text| !text.is_empty() || role != "system") {
        chat.resume(role);
        chat.add_text(&text);
    }
    fields.objects(name, MAX_MESSAGES)?.into_iter().try_for_each(|one| block(chat, one, role))
}

/// Unless a request asks for reasoning, it is turned off where the template can do that, and hidden otherwise.
fn thinking(chat: &mut Conversation<'_>, mut fields: Fields<'_>) -> Checked<Thinking> {
    let shown =
        if fields.text("display")?.is_some_and(|kind| kind == "omitted") { Thinking::Omitted } else { Thinking::Shown };
    let thinking = match fields.text("type")?.as_deref() {
        None | Some("disabled") => Thinking::Hidden,
        // Agents ask for it of every model. It allows reasoning, and does not demand any.
        Some("adaptive" | "enabled") => shown,
        Some(_) => return Err(fields.refusal("type", "must be enabled, adaptive or disabled")),
    };
    chat.variables.insert("enable_thinking".into(), (thinking != Thinking::Hidden).into());
    // Anthropic takes it as a target, and not as a limit.
    fields.integer("budget_tokens")?;
    fields.finish(&[]).map(|()| thinking)
}

pub(super) fn read<'a>(body: &mut Fields<'_>, served: &'a Served) -> Checked<(Conversation<'a>, Thinking)> {
    let mut output = body.object("output_config")?;
    let format = Format::of_object(output.object("format")?)?.or(Format::of_object(body.object("output_format")?)?);
    let mut chat = Conversation::new(served, toolset(body)?, format)?;
    content(&mut chat, body, "system", "system")?;
    let messages = body.objects("messages", MAX_MESSAGES)?;
    if messages.is_empty() {
        return Err(body.refusal("messages", format!("must be a list of 1 to {MAX_MESSAGES} messages")));
    }
    for mut message in messages {
        let role = message.required_text("role")?;
        if !["user", "assistant", "system"].contains(&&*role) {
            return Err(message.refusal("role", "must be user, assistant or system"));
        } else if !message.has("content") {
            return Err(message.refusal("content", "is missing"));
        }
        content(&mut chat, &mut message, "content", &role)?;
        message.finish(&[])?;
    }
    let thinking = thinking(&mut chat, body.object("thinking")?)?;
    // Anthropic's default asks nothing of a model that has no levels.
    if let Some(level) =
        output.text("effort")?.filter(|level| level != "high" || chat.template().contains("reasoning_effort"))
    {
        chat.set_effort(&output, "effort", &level)?;
    }
    output.finish(&[])?;
    chat.read_variables(body)?;
    chat.ending = if chat.ends_in_answer() { Ending::InsideMessage } else { Ending::NewAnswer };
    body.pass(&["cache_control", "inference_geo", "model", "speed", "user_profile_id", "workspace_id"]);
    let keeps_all = r#"[{"type":"clear_thinking_20251015","keep":"all"}]"#;
    body.object("context_management")?.finish(&[("edits", &[keeps_all])])?;
    Ok((chat, thinking))
}
