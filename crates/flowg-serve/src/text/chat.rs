//! OpenAI's `/v1/chat/completions`.

use std::sync::Arc;

use flowg_llm::{Logprobs, Tokenizer};
use serde_json::{Value, json};

use super::answer::{Dialect, Events};
use super::conversation::Conversation;
use super::decoding::{self, Decoding};
use super::idle::IDLE;
use super::openai::{self, Wrapper};
use super::transcript::{Block, Change, Choice, Kind, Progress, Transcript};
use super::{Asked, Parsed, messages};
use crate::fields::Fields;
use crate::refusal::Checked;

struct Chat {
    wrapper: Wrapper,
    /// It is there if log probabilities were asked for.
    tokenizer: Option<Arc<Tokenizer>>,
    /// Whether the request has `functions`, so that the answer has a `function_call`.
    is_older: bool,
    shows_reasoning: bool,
    /// How many choices a stream has opened.
    opened: usize,
}

fn read<'a>(asked: &Asked<'a>, mut body: Fields<'_>) -> Checked<(Conversation<'a>, Decoding, Chat)> {
    let conversation = messages::read(&mut body, asked.served)?;
    let mut decoding = Decoding::of_chat(&mut body, asked, "stop")?;
    decoding.copies = decoding::copies(&mut body)?;
    decoding.request.logprobs = match (body.flag("logprobs")?, decoding::alternatives(&mut body, "top_logprobs")?) {
        (Some(true), count) => Some(count.unwrap_or(0)),
        (_, Some(1..)) => return Err(body.refusal("top_logprobs", "needs \"logprobs\" to be true")),
        _ => None,
    };
    let chat = Chat {
        opened: 0,
        wrapper: Wrapper::read(&mut body, "chatcmpl", ["chat.completion", "chat.completion.chunk"])?,
        tokenizer: decoding.request.logprobs.map(|_| asked.served.tokenizer.clone()),
        is_older: conversation.toolset.field == "functions",
        shows_reasoning: body.flag("include_reasoning")? != Some(false),
    };
    body.finish(IDLE).map(|()| (conversation, decoding, chat))
}

pub(super) fn parse(asked: &Asked<'_>, body: Fields<'_>) -> Checked<Parsed> {
    let (conversation, decoding, chat) = read(asked, body)?;
    Ok(Parsed { streams: decoding.streams, task: conversation.task(asked, decoding)?, dialect: Box::new(chat) })
}

/// llama-server's `/apply-template`.
pub(super) fn apply_template(asked: &Asked<'_>, body: Fields<'_>) -> Checked<Value> {
    Ok(json!({"prompt": read(asked, body)?.0.text()?}))
}

fn call(block: &Block, arguments: &str) -> Option<Value> {
    let Kind::Call(name) = &block.kind else { return None };
    Some(
        json!({"id": format!("call_{}", block.id), "type": "function", "function": {"name": name, "arguments": arguments}}),
    )
}

impl Chat {
    fn finish_reason(&self, choice: &Choice) -> &'static str {
        match (choice.is_cut(), choice.has_calls(), self.is_older) {
            (true, ..) => "length",
            (_, true, true) => "function_call",
            (_, true, false) => "tool_calls",
            (_, false, _) => "stop",
        }
    }

    fn logprobs(&self, tokens: &[(u32, Logprobs)]) -> Value {
        self.tokenizer
            .as_ref()
            .map(|tokenizer| json!({"content": openai::scored(tokenizer, tokens), "refusal": null}))
            .into()
    }

    fn message(&self, choice: &Choice) -> Value {
        let content = Some(choice.text(Kind::Content)).filter(|text| !text.is_empty() || !choice.has_calls());
        let mut message = json!({"role": "assistant", "content": content, "refusal": null});
        let reasoning = choice.text(Kind::Reasoning);
        if self.shows_reasoning && !reasoning.is_empty() {
            message["reasoning_content"] = reasoning.into();
        }
        match &Vec::from_iter(choice.blocks.iter().filter_map(|block| call(block, &block.text)))[..] {
            [] => {}
            [first, ..] if self.is_older => message["function_call"] = first["function"].clone(),
            calls => message["tool_calls"] = calls.into(),
        }
        message
    }

    fn delta(&self, blocks: &[Block], change: Change) -> Option<Value> {
        let (place, mut call) = match change {
            Change::Open(place) => (place, call(&blocks[place], "")?),
            Change::Grow(place, text) => match blocks[place].kind {
                Kind::Content => return Some(json!({"content": text})),
                Kind::Reasoning => return self.shows_reasoning.then(|| json!({"reasoning_content": text})),
                Kind::Call(_) => (place, json!({"function": {"arguments": text}})),
            },
            Change::Close(_) => return None,
        };
        call["index"] = blocks[..place].iter().filter(|block| matches!(block.kind, Kind::Call(_))).count().into();
        Some(if self.is_older { json!({"function_call": call["function"]}) } else { json!({"tool_calls": [call]}) })
    }
}

impl Dialect for Chat {
    fn whole(&mut self, transcript: &Transcript) -> Value {
        let choice = |(index, choice): (usize, &Choice)| {
            let mut one =
                json!({"index": index, "message": self.message(choice), "finish_reason": self.finish_reason(choice)});
            one["logprobs"] = self.logprobs(&choice.tokens);
            one
        };
        self.wrapper.whole(transcript, transcript.choices.iter().enumerate().map(choice).collect())
    }

    fn progress(&mut self, transcript: &Transcript, progress: Progress<'_>, events: &mut Events) {
        let Progress { index, choice, changes, mut tokens, .. } = progress;
        // OpenAI's client appends each choice that is new to it, so they must open in order, whichever starts first.
        for index in self.opened..=index {
            let delta = json!({"role": "assistant", "content": ""});
            let one = json!({"index": index, "delta": delta, "logprobs": null, "finish_reason": null});
            self.wrapper.chunk(transcript, one, events);
        }
        self.opened = self.opened.max(index + 1);
        let mut send = |delta: Value, tokens: &[_], reason: Option<&str>| {
            let logprobs = if tokens.is_empty() { Value::Null } else { self.logprobs(tokens) };
            let one = json!({"index": index, "delta": delta, "logprobs": logprobs, "finish_reason": reason});
            self.wrapper.chunk(transcript, one, events);
        };
        for delta in changes.into_iter().filter_map(|change| self.delta(&choice.blocks, change)) {
            send(delta, std::mem::take(&mut tokens), None);
        }
        if choice.finish.is_some() || !tokens.is_empty() {
            send(json!({}), tokens, choice.finish.as_ref().map(|_| self.finish_reason(choice)));
        }
    }

    fn close(&mut self, transcript: &Transcript, events: &mut Events) {
        self.wrapper.close(transcript, events);
    }
}
