//! The items that a request for a response has, or refers to, as a chat.

use std::collections::HashMap;

use flowg_llm::Message;
use serde_json::json;
use serde_json::value::{RawValue, to_raw_value};

use super::store::{Item, Store};
use crate::fields::Fields;
use crate::refusal::{Checked, Refusal};
use crate::text::conversation::{Conversation, MAX_MESSAGES};
use crate::text::{Asked, messages};

fn add(chat: &mut Conversation<'_>, mut item: Fields<'_>) -> Checked<()> {
    match item.text("type")?.as_deref() {
        None | Some("message") => {
            match &*item.required_text("role")? {
                "system" | "developer" => chat.resume("system"),
                "assistant" => chat.resume("assistant"),
                "user" => chat.begin(Message::new("user", "")),
                _ => return Err(item.refusal("role", "must be system, developer, user or assistant")),
            }
            if !item.has("content") {
                return Err(item.refusal("content", "is missing"));
            }
            messages::content(chat, &mut item, "content")?;
        }
        Some("reasoning") => {
            chat.resume("assistant");
            let (whole, summary) = (item.objects("content", MAX_MESSAGES)?, item.objects("summary", MAX_MESSAGES)?);
            for mut part in if whole.is_empty() { summary } else { whole } {
                chat.add_reasoning(&part.required_text("text")?);
            }
            // Only OpenAI's own models can read it.
            item.pass(&["encrypted_content"]);
        }
        Some("function_call") => {
            chat.resume("assistant");
            let id = item.required_text("call_id")?;
            messages::call(&mut item, id).and_then(|call| chat.add_call(&item, "type", call))?;
        }
        Some("function_call_output") => {
            let message = Message::new("tool", "").with_call_id(item.required_text("call_id")?);
            chat.begin_result(&item, "type", message)?;
            messages::content(chat, &mut item, "output")?;
            item.pass(&["name"]);
        }
        Some(kind) => return Err(item.refusal("type", format!("is {kind:.40}, which is not supported"))),
    }
    item.pass(messages::HARMLESS);
    item.finish(&[])
}

fn given(body: &mut Fields<'_>) -> Checked<Vec<Item>> {
    if let Some(text) = body.if_text("input")? {
        return Ok(vec![to_raw_value(&json!({"role": "user", "content": text})).map_err(Refusal::failed)?.into()]);
    }
    let kind = format!("text, or a list of up to {MAX_MESSAGES} items");
    let items = body.checked("input", &kind, |all: Vec<&RawValue>| (all.len() <= MAX_MESSAGES).then_some(all))?;
    Ok(items.into_iter().flatten().map(|item| item.to_owned().into()).collect())
}

/// The id that an item refers to, if it is a reference.
fn reference(mut item: Fields<'_>) -> Checked<Option<String>> {
    let kind = item.text("type")?;
    let is_reference = kind.map_or(item.has("id") && !item.has("role"), |kind| kind == "item_reference");
    is_reference.then(|| item.required_text("id")).transpose()
}

/// Adds the items of the previous response and then the request's own to `chat`, and gives them all.
pub(super) fn read(
    chat: &mut Conversation<'_>,
    body: &mut Fields<'_>,
    asked: &Asked<'_>,
    store: &Store,
) -> Checked<Vec<Item>> {
    let (stored, mut items) = (store.of(&asked.party), Vec::new());
    if let Some(id) = body.text("previous_response_id")? {
        let mut unknown = body.refusal("previous_response_id", "names no response that is stored; send the whole chat");
        unknown.code = Some("previous_response_not_found");
        for item in stored.iter().find(|stored| stored.id == id).ok_or(unknown)?.items() {
            add(chat, body.child("previous_response_id", item)?)?;
            items.push(item.clone());
        }
    }
    let (mut outputs, mut bytes) = (None, 0);
    for (index, mut item) in given(body)?.into_iter().enumerate() {
        let name = format!("input[{index}]");
        if let Some(id) = reference(body.child(&name, &item)?)? {
            let all = || {
                HashMap::<_, _>::from_iter(stored.iter().flat_map(|stored| &stored.output).map(|(id, item)| (id, item)))
            };
            let found = outputs.get_or_insert_with(all).get(&id);
            item = Item::clone(
                found.ok_or_else(|| body.refusal(&name, "refers to no item that is stored; send the item"))?,
            );
        }
        bytes += item.get().len();
        if bytes > asked.settings.max_body {
            return Err(body.refusal(&name, "makes the input larger than --max-body"));
        }
        add(chat, body.child(&name, &item)?)?;
        items.push(item);
    }
    if items.is_empty() {
        return Err(body.refusal("input", "is missing or empty"));
    }
    Ok(items)
}
