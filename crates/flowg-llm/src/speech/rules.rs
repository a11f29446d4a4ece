//! Whisper's rules: which token comes next, and which of a window's tokens count.

use std::ops::Range;

use flowg_frontends::whisper::Speech;

/// The first timestamp's token. If the model has none, no token reaches it.
pub(super) fn first_timestamp(speech: &Speech) -> usize {
    speech.no_timestamps.map_or(speech.vocabulary, |token| token + 1)
}

/// The first of `tokens` with the greatest logit.
pub(super) fn likeliest(logits: &[f32], tokens: impl Iterator<Item = usize>) -> Option<usize> {
    tokens.reduce(|best, token| if logits[token] > logits[best] { token } else { best })
}

fn forbid(logits: &mut [f32], tokens: Range<usize>) {
    logits.iter_mut().take(tokens.end).skip(tokens.start).for_each(|logit| *logit = f32::NEG_INFINITY);
}

/// Each phrase stands between two timestamps, and time does not go back.
fn keep_time(speech: &Speech, logits: &mut [f32], said: &[usize]) {
    let (first, end) = (first_timestamp(speech), logits.len());
    forbid(logits, first - 1..first);
    let mut has_closed = false;
    match *said {
        [] => {
            forbid(logits, 0..first);
            forbid(logits, speech.latest_start.map_or(end, |latest| first + latest + 1)..end);
        }
        [.., last] if last < first => {}
        [.., word, _] if word < first => {
            has_closed = true;
            forbid(logits, 0..speech.end);
        }
        _ => forbid(logits, first..end),
    }
    // A phrase may start where the last one ended, but it must last.
    if let Some(&latest) = said.iter().rfind(|&&token| token >= first) {
        forbid(logits, first..latest + usize::from(!has_closed));
    }
    // A timestamp comes if all of them together are likelier than any other token.
    let likeliest = logits[..first].iter().copied().fold(f32::NEG_INFINITY, f32::max);
    if logits[first..].iter().map(|logit| f64::from(logit - likeliest).exp()).sum::<f64>() > 1.0 {
        forbid(logits, 0..first);
    }
}

/// The logarithm of the probability that `logits` give a token.
pub(super) fn logprob(logits: &[f32], token: usize) -> f64 {
    let greatest = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
    let total: f64 = logits.iter().map(|logit| f64::from((logit - greatest).exp())).sum();
    f64::from(logits[token] - greatest) - total.ln()
}

/// The token that follows those `said` in a window, and its log probability among those that may.
pub(super) fn choose(speech: &Speech, mut logits: Vec<f32>, said: &[usize], has_timestamps: bool) -> (usize, f64) {
    let suppressed = speech.suppressed.iter().chain(speech.suppressed_first.iter().filter(|_| said.is_empty()));
    suppressed.for_each(|&token| logits[token] = f32::NEG_INFINITY);
    if has_timestamps {
        keep_time(speech, &mut logits, said);
    }
    let best = likeliest(&logits, 0..logits.len());
    best.filter(|&token| logits[token].is_finite()).map_or((speech.end, 0.0), |token| (token, logprob(&logits, token)))
}

/// The frames of a phrase, and its tokens.
type Timed<'a> = (Range<usize>, &'a [usize]);

/// The phrases of a window of so many frames, and the frame that the next window
/// starts at. What follows the last whole phrase was cut off by the window's end, and is left to the next.
pub(super) fn phrases<'a>(speech: &Speech, said: &'a [usize], frames: usize) -> (Vec<Timed<'a>>, usize) {
    let first = first_timestamp(speech);
    let frame = |token: usize| token.saturating_sub(first) * Speech::FRAMES_OF_TIMESTAMP;
    let mut parts: Vec<_> = said.chunk_by(|&a, &b| a < first || b < first).collect();
    if parts.len() < 2 {
        let end = said.iter().rfind(|&&token| token >= first).map(|&token| frame(token)).filter(|&end| end > 0);
        return (vec![(0..end.unwrap_or(frames), said)], frames);
    }
    let is_whole = matches!(*said, [.., word, last] if word < first && last >= first);
    parts.truncate(parts.len() - usize::from(!is_whole));
    let phrases = Vec::from_iter(parts.into_iter().map(|part| (frame(part[0])..frame(part[part.len() - 1]), part)));
    // The next window must start later than this one.
    let resume = phrases.last().map(|(frames, _)| frames.end).filter(|&end| !is_whole && end > 0);
    (phrases, resume.unwrap_or(frames))
}
