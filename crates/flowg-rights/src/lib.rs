//! What a model may do besides computing. docs/capabilities.md is the manual.
//!
//! ```
//! use flowg_rights::{Effect, Grant, Rights, SecretKey, Signature, Token};
//!
//! let (owner, author) = (SecretKey::generate()?, SecretKey::generate()?);
//! let token = Token::issue(&owner, author.public(), Grant::new().host("example.com")?);
//! let signer = Signature::of(b"the model", &author).check(b"the model")?;
//!
//! let rights = Rights::default().with_token(&token, &[owner.public()], signer)?;
//! assert!(rights.check(&Effect::reading("https://example.com/data.csv")).is_ok());
//! assert!(rights.check(&Effect::Write("out.csv".into())).is_err());
//! # Ok::<(), flowg_rights::Error>(())
//! ```

mod effect;
mod grant;
mod key;
mod token;

pub use effect::Effect;
pub use grant::Grant;
pub use key::{PublicKey, SecretKey, Signature};
pub use token::Token;

/// Why something is not allowed, or is no key, signature or token.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Error(String);

type Result<T> = std::result::Result<T, Error>;

/// Returns an [`Error`] with a formatted cause unless the condition holds.
macro_rules! require {
    ($condition:expr, $($cause:tt)+) => {
        if !$condition {
            return Err($crate::Error(format!($($cause)+)));
        }
    };
}
use require;

/// What one model may do: by default, nothing.
#[derive(Clone, Debug, Default)]
pub struct Rights {
    has_all: bool,
    allowed: Grant,
    /// The grants of a token that was verified. Each is asked, since a link may lead out of the ones before it.
    chain: Vec<Grant>,
}

impl Rights {
    /// Every effect.
    pub fn all() -> Self {
        Self { has_all: true, ..Self::default() }
    }

    /// The paths, hosts and kernels of a grant, on the word of whoever runs the model.
    pub fn new(allowed: Grant) -> Self {
        Self { allowed, ..Self::default() }
    }

    /// Also what a token grants to the model's `signer`, with the token's limits. It must start at a trusted key.
    pub fn with_token(self, token: &Token, trusted: &[PublicKey], signer: PublicKey) -> Result<Self> {
        Ok(Self { chain: token.verify(trusted, signer, grant::now())?, ..self })
    }

    /// Refuses an effect that is not allowed, and says which flag would allow it. Paths are resolved now.
    pub fn check(&self, effect: &Effect) -> Result<()> {
        let is_granted = !self.chain.is_empty() && self.chain.iter().all(|grant| grant.permits(effect));
        let is_allowed = self.has_all || effect.is_standard_stream() || self.allowed.permits(effect) || is_granted;
        require!(is_allowed, "it may not {effect}; allow that with {}, or with a token", effect.flag());
        Ok(())
    }

    /// The devices that a token confines the model to.
    pub fn devices(&self) -> Option<&[String]> {
        self.chain.last()?.devices.as_deref()
    }

    /// Refuses a device that a token does not name.
    pub fn check_device(&self, device: &str) -> Result<()> {
        let named = self.devices().filter(|named| !named.iter().any(|name| grant::covers_device(name, device)));
        named.map_or(Ok(()), |named| Err(Error(format!("the token allows {}, and not {device}", named.join(", ")))))
    }

    /// The energy that a token allows one command.
    pub fn max_joules(&self) -> Option<f64> {
        self.chain.last()?.microjoules.map(|micro| micro as f64 / 1e6)
    }
}
