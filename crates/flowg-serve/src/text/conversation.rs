//! A chat in the terms that every API shares, and the prompt and the task that it becomes.

use std::collections::BTreeMap;

use flowg_llm::reply::{Call, Reply};
use flowg_llm::{Constraint, Ending, Grammar, Json, LanguageModel, Message, Prompt};

use super::decoding::Decoding;
use super::format::Format;
use super::images::{MAX_IMAGES, Picture};
use super::job::Task;
use super::tools::Toolset;
use super::{Asked, Served};
use crate::fields::Fields;
use crate::refusal::{Checked, Refusal};

/// The most messages of a chat, and the most parts or calls of a message.
pub(super) const MAX_MESSAGES: usize = 4096;

/// A message while it is read.
struct Turn {
    message: Message,
    reasoning: String,
    calls: Vec<Call>,
    /// Whether its last part is text, from which a line end parts the next.
    ends_in_text: bool,
}

pub(super) struct Conversation<'a> {
    served: &'a Served,
    turns: Vec<Turn>,
    pictures: Vec<Picture>,
    pub(super) variables: BTreeMap<String, Json>,
    pub(super) ending: Ending,
    pub(super) toolset: Toolset,
    pub(super) format: Option<Format>,
    /// Whether the reasoning stays in the content, as the model has written it.
    pub(super) is_raw: bool,
    /// Whether it gets no token that its template has not written.
    pub(super) is_bare: bool,
}

impl<'a> Conversation<'a> {
    pub(super) fn new(served: &'a Served, toolset: Toolset, format: Option<Format>) -> Checked<Self> {
        if !toolset.tools.is_empty() && !served.syntax.has_calls() {
            let cause = "is not supported, since the model's chat template shows no known way to write a call";
            return Err(Refusal::of_field(toolset.field, cause));
        }
        let (turns, pictures, variables) = Default::default();
        Ok(Self {
            served,
            turns,
            pictures,
            variables,
            ending: Ending::NewAnswer,
            toolset,
            format,
            is_raw: false,
            is_bare: false,
        })
    }

    pub(super) fn template(&self) -> &'a str {
        self.served.model.chat_template().unwrap_or_default()
    }

    /// Starts a message. All that is added goes into the last one.
    pub(super) fn begin(&mut self, message: Message) {
        self.turns.push(Turn { message, reasoning: String::new(), calls: Vec::new(), ends_in_text: false });
    }

    /// Goes on with the last message if it has this role, and otherwise starts one.
    pub(super) fn resume(&mut self, role: &str) {
        if self.turns.last().is_none_or(|last| last.message.role != role) {
            self.begin(Message::new(role, ""));
        }
    }

    /// Starts the result of a call. `fields` says under `name` that it is one.
    pub(super) fn begin_result(&mut self, fields: &Fields<'_>, name: &str, message: Message) -> Checked<()> {
        if !self.served.syntax.has_calls() && !self.template().contains("tool") {
            return Err(fields.refusal(name, "marks a tool's result, and the model's chat template knows no tools"));
        }
        self.begin(message);
        Ok(())
    }

    pub(super) fn add_text(&mut self, text: &str) {
        let Some(turn) = self.turns.last_mut().filter(|_| !text.is_empty()) else { return };
        let is_further = std::mem::replace(&mut turn.ends_in_text, true);
        turn.message.content.extend([if is_further { "\n" } else { "" }, text]);
    }

    pub(super) fn add_reasoning(&mut self, text: &str) {
        let Some(turn) = self.turns.last_mut().filter(|_| !text.is_empty()) else { return };
        let is_further = !turn.reasoning.is_empty();
        turn.reasoning.extend([if is_further { "\n" } else { "" }, text]);
    }

    /// `fields` has the call under `name`.
    pub(super) fn add_call(&mut self, fields: &Fields<'_>, name: &str, mut call: Call) -> Checked<()> {
        if !self.served.syntax.has_calls() && !self.template().contains("tool_calls") {
            return Err(fields.refusal(name, "has a call, and the model's chat template knows none"));
        }
        if call.arguments.trim().is_empty() {
            call.arguments = "{}".into();
        }
        if let Some(turn) = self.turns.last_mut() {
            turn.calls.push(call);
        }
        Ok(())
    }

    /// `part` is one whose `type` says that it is an image.
    pub(super) fn add_image(&mut self, part: &Fields<'_>, picture: Picture) -> Checked<()> {
        if self.served.vision.is_none() {
            return Err(part.refusal("type", "is that of an image, and the model has no vision tower"));
        } else if self.pictures.len() == MAX_IMAGES {
            return Err(Refusal::of_field(
                &picture.field,
                format!("is one too many: a chat may have {MAX_IMAGES} images"),
            ));
        }
        if let Some(turn) = self.turns.last_mut() {
            turn.message.push_image();
            turn.ends_in_text = false;
            self.pictures.push(picture);
        }
        Ok(())
    }

    pub(super) fn is_empty(&self) -> bool {
        self.turns.is_empty()
    }

    /// Whether its last message is an answer that the model could go on with.
    pub(super) fn ends_in_answer(&self) -> bool {
        self.turns.last().is_some_and(|last| last.message.role == "assistant" && last.calls.is_empty())
    }

    /// Turns reasoning on or off, if the template would heed that. `fields` asks for it under `name`.
    pub(super) fn set_thinking(&mut self, fields: &Fields<'_>, name: &str, thinks: bool) -> Checked<()> {
        if !self.template().contains("enable_thinking") && thinks != self.served.syntax.has_reasoning() {
            return Err(fields.refusal(name, "is not supported by the model's chat template"));
        }
        self.variables.insert("enable_thinking".into(), thinks.into());
        Ok(())
    }

    /// The same for how much it reasons.
    pub(super) fn set_effort(&mut self, fields: &Fields<'_>, name: &str, level: &str) -> Checked<()> {
        let has_levels = self.template().contains("reasoning_effort");
        if level == "none" && (self.template().contains("enable_thinking") || !has_levels) {
            return self.set_thinking(fields, name, false);
        } else if !has_levels {
            return Err(fields.refusal(name, "is not supported by the model's chat template"));
        }
        self.variables.insert("reasoning_effort".into(), level.into());
        Ok(())
    }

    /// Reads the template's own variables, which override all others.
    pub(super) fn read_variables(&mut self, body: &mut Fields<'_>) -> Checked<()> {
        let given = body.take::<BTreeMap<String, Json>>("chat_template_kwargs", "an object")?.unwrap_or_default();
        if given.contains_key("messages") {
            return Err(body.refusal("chat_template_kwargs", "cannot set \"messages\""));
        }
        self.variables.extend(given);
        Ok(())
    }

    /// The model with the template's variables set, and the messages as the template takes them.
    fn arranged(&mut self) -> (LanguageModel, Vec<Message>) {
        let Served { model, syntax, .. } = self.served;
        let message = |Turn { message, reasoning, calls, .. }| match reasoning.is_empty() {
            true => message.with_calls(calls),
            false => message.with_calls(calls).with_field("reasoning_content", reasoning.as_str().into()),
        };
        let mut messages = syntax.arranged(self.turns.drain(..).map(message).collect());
        let variables = std::mem::take(&mut self.variables).into_iter();
        let model = variables.fold(model.clone(), |model, (name, value)| model.with_template_variable(name, value));
        match &self.toolset.tools[..] {
            [] => (model, messages),
            tools => (syntax.offer(tools, model, &mut messages), messages),
        }
    }

    /// What the chat template makes of it.
    pub(super) fn text(mut self) -> Checked<String> {
        let (model, messages) = self.arranged();
        Ok(model.conversation_text(&self.served.tokenizer, &messages, self.ending)?)
    }

    /// Unless it `embeds` them, its images only hold their places.
    fn prompt(&self, asked: &Asked<'_>, model: &LanguageModel, messages: &[Message], embeds: bool) -> Checked<Prompt> {
        let Served { tokenizer, vision, engine, .. } = self.served;
        if let Some(vision) = vision.as_ref().filter(|_| !self.pictures.is_empty()) {
            let pixels = vision.pixels(asked, &self.pictures)?;
            let with = |images: Vec<_>| {
                vision.tower.conversation_prompt_until(model, tokenizer, messages, &images, self.ending)
            };
            let blank = with(pixels.iter().map(|pixels| vision.blank(pixels)).collect())?;
            if !embeds {
                return Ok(blank);
            }
            model.check(blank.tokens(), engine.context())?;
            return Ok(with(pixels.iter().map(|pixels| vision.embed(pixels)).collect::<Checked<_>>()?)?);
        }
        let mut tokens = model.conversation_prompt_until(tokenizer, messages, self.ending)?;
        let bos = tokenizer.bos().filter(|bos| self.is_bare && tokens.first() == Some(bos));
        if let Some(spelling) = bos.and_then(|bos| tokenizer.spelling(bos))
            && !model.conversation_text(tokenizer, messages, self.ending)?.starts_with(spelling)
        {
            tokens.remove(0);
        }
        Ok(tokens.into())
    }

    /// The tokens of its prompt, however many they are.
    pub(super) fn tokens(mut self, asked: &Asked<'_>) -> Checked<Vec<u32>> {
        let (model, messages) = self.arranged();
        Ok(self.prompt(asked, &model, &messages, false)?.tokens().into())
    }

    fn reply(&self, prompt: &Prompt, last: &Message) -> Checked<Reply> {
        let Served { tokenizer, syntax, .. } = self.served;
        let Toolset { tools, choice, is_parallel, .. } = &self.toolset;
        if let Some(format) = &self.format
            && self.ending == Ending::InsideMessage
            && !last.content.is_empty()
        {
            return Err(Refusal::of_field(&format.field, "cannot go with a last message that is continued"));
        }
        let reply = Reply::new(if self.is_raw { Default::default() } else { syntax.clone() });
        let reply = reply.after(tokenizer, prompt.tokens(), self.ending, last).with_tools(tools.clone());
        Ok(reply
            .with_choice(choice.clone(), *is_parallel)
            .with_content(self.format.as_ref().map(|format| format.grammar.clone())))
    }

    fn constraint(&self, reply: &Reply) -> Checked<Option<Constraint>> {
        let compiled =
            reply.grammar().and_then(|grammar| grammar.map(|one| self.served.grammars.compile(&one)).transpose());
        compiled.or_else(|cause| {
            // By itself, a format that is at fault gives a cause in its own terms.
            let format =
                self.format.as_ref().map(|format| format.compile(self.served).map(|_| &format.field)).transpose()?;
            for tool in &self.toolset.tools {
                if let Err(cause) = self.served.grammars.compile(&Grammar::JsonSchema(tool.parameters.to_string())) {
                    return Err(Refusal::of_field(
                        self.toolset.field,
                        format!("cannot be enforced for {}: {cause}", tool.name),
                    ));
                }
            }
            let field = format.filter(|_| self.toolset.tools.is_empty()).map_or(self.toolset.field, String::as_str);
            Err(Refusal::of_field(field, format!("cannot be enforced: {cause}")))
        })
    }

    pub(super) fn task(mut self, asked: &Asked<'_>, mut decoding: Decoding) -> Checked<Task> {
        let (model, messages) = self.arranged();
        let last = messages.last().ok_or_else(|| Refusal::bad("the chat has no message"))?;
        let prompt = self.prompt(asked, &model, &messages, true)?;
        let reply = self.reply(&prompt, last)?;
        decoding.constrain(self.constraint(&reply)?)?;
        Ok(Task { allows_parallel_calls: self.toolset.is_parallel, ..decoding.task(self.served, vec![prompt], reply)? })
    }
}
