//! The tokens that may come next, which another thread works out while the device computes their logits.

use std::sync::{Arc, OnceLock};
use std::time::Instant;

use llguidance::Matcher;
use llguidance::toktrie::SimpleVob;

use super::{Constraint, MASKERS, refusal};
use crate::Result;

#[derive(Clone)]
pub(crate) struct NextMask(Arc<OnceLock<(Matcher, Result<SimpleVob, String>)>>);

impl NextMask {
    fn spawn(mut matcher: Matcher, token: Option<u32>) -> Self {
        let next = Self(Arc::default());
        let result = next.0.clone();
        MASKERS.spawn(move || {
            // A text that is complete goes on with tokens that end it.
            let taken = token.filter(|_| !matcher.is_stopped()).map_or(Ok(()), |token| matcher.consume_token(token));
            let mask = taken.and_then(|()| matcher.compute_mask_or_eos()).map_err(|cause| cause.to_string());
            _ = result.set((matcher, mask));
        });
        next
    }

    /// That of a text's first token. Clones of a constraint would take turns at one lexer, so it gets its own.
    pub(crate) fn first(constraint: &Constraint) -> Self {
        Self::spawn(constraint.0.deep_clone(), None)
    }

    /// That which follows, once this one has let `token` through.
    pub(crate) fn after(self, token: u32) -> Self {
        let (matcher, _) = Arc::unwrap_or_clone(self.0).into_inner().expect("the token was chosen by this mask");
        Self::spawn(matcher, Some(token))
    }

    /// A bit for each token, unless they are not ready by the deadline.
    pub(crate) fn bits(&self, deadline: Instant) -> Option<Result<&[u32]>> {
        while self.0.get().is_none() && Instant::now() < deadline {
            std::thread::yield_now();
        }
        let (_, mask) = self.0.get()?;
        Some(mask.as_ref().map(SimpleVob::as_slice).map_err(|cause| refusal("grammar", cause)))
    }
}
