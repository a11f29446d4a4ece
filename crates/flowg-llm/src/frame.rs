//! The text around a user's one message, for hosts that run no templates.

use flowg_ir::Metadata;

use crate::Tokenizer;
use crate::chat::{Chat, Ending, Message, TEMPLATE, Variables};
use crate::template::{self, Clock};

/// Stands in for a message, to find the template's own text around it.
const MARKER: &str = "\u{e000}message\u{e001}";
/// Stands on each side of the format of a date, which the host fills in.
const DATE: char = '\u{e002}';
/// The fields of a date that hosts know.
const DATE_FIELDS: [&str; 9] = ["%Y", "%m", "%d", "%b", "%B", "%A", "%H", "%M", "%S"];
/// A template that escapes, recases, cuts or reflows its message changes this one.
const PROBE: &str = "Né \"à\" 'Ü' <b>&\\ {x}\t1,  2\r\n\n\n猫.";
const PROBE_REPEATS: usize = 500;
/// The most string literals that are tried as messages.
const MAX_LITERALS: usize = 2000;

/// Tokens may span a message's edges but never a control token, so a chat's text is cut at the nearest of those.
fn cut(tokenizer: &Tokenizer, before: &str, after: &str) -> [String; 4] {
    let (head, before) = before.split_at(tokenizer.controls(before).map(|found| found.end).max().unwrap_or(0));
    let (after, tail) = after.split_at(tokenizer.controls(after).next().map_or(after.len(), |found| found.start));
    [head, before, after, tail].map(String::from)
}

/// `text` with its dates filled in, if a host could do that.
fn dated(text: &str, now: &Clock) -> Option<String> {
    let part = |(place, part): (usize, &str)| match place % 2 {
        0 => Some(part.into()),
        _ if DATE_FIELDS.iter().fold(part.into(), |rest: String, field| rest.replace(field, "")).contains('%') => None,
        _ => now.format(part).ok(),
    };
    text.split(DATE).enumerate().map(part).collect()
}

/// Adds the frame, unless the template does more than to trim the message. Where it does more only to a message with one
/// of its own words in it, those are listed, and the host refuses such a message.
pub(crate) fn describe(tokenizer: &Tokenizer, metadata: &mut Metadata) {
    let Some(source) = metadata.text(TEMPLATE).map(String::from) else { return };
    let (variables, now) = (&Variables::new(), Clock::now());
    let rendered = |message: &str, now: &Clock| {
        let messages = &[Message::new("user", message)];
        Chat { tokenizer, template: &source, messages, variables, ending: Ending::NewAnswer }.text_at(now).ok()
    };
    let Some(frame) = rendered(MARKER, &Clock::Deferred(DATE)) else { return };
    let Some((before, after)) = frame.split_once(MARKER).filter(|(_, after)| !after.contains(MARKER)) else { return };
    let Some((start, end)) = dated(before, &now).zip(dated(after, &now)) else { return };
    let trims = rendered(&format!(" {MARKER} "), &now) == rendered(MARKER, &now);
    let fits = |message: &str| {
        let kept = if trims { message.trim_matches(template::is_space) } else { message };
        rendered(message, &now) == Some([&start, kept, &end].concat())
    };
    if !fits(&format!("\n {} \n", PROBE.repeat(PROBE_REPEATS))) {
        return;
    }
    let mut words = template::literals(&source);
    words.push(String::new());
    words.sort_unstable();
    words.dedup();
    if words.len() > MAX_LITERALS {
        return;
    }
    // Some look for two words at once, such as a tag at each end.
    let acts_on_pair = |word: &str| word.strip_prefix('<').is_some_and(|name| !fits(&format!("{word}x</{name}")));
    words.retain(|word| !fits(word) || !word.is_empty() && !fits(&format!("x{word}x")) || acts_on_pair(word));
    metadata.set("llm.chat.frame", cut(tokenizer, before, after).to_vec());
    metadata.set("llm.chat.trims", trims);
    metadata.set("llm.chat.refused", words);
    metadata.set("llm.chat.starts", !tokenizer.is_checkpoint);
}
