//! Ed25519 keys, and signatures on files.

use std::fmt;
use std::io::{self, Write};
use std::path::Path;
use std::str::FromStr;

use ed25519_dalek::{Signer, SigningKey, VerifyingKey};
use serde::{Deserialize, Serialize};

use crate::{Error, Result, require};

/// The first word of each text form, which holds its version.
const SECRET: &str = "flowg-secret-key-1";
const PUBLIC: &str = "flowg-public-key-1";
const SIGNATURE: &str = "flowg-signature-1";

pub(crate) fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

pub(crate) fn unhex<const N: usize>(text: &str) -> Option<[u8; N]> {
    let digits =
        text.chars().map(|digit| digit.to_digit(16)).collect::<Option<Vec<_>>>().filter(|all| all.len() == 2 * N)?;
    Some(std::array::from_fn(|at| (digits[2 * at] << 4 | digits[2 * at + 1]) as u8))
}

/// The words that follow `kind`. An error never quotes the text, which may be a secret.
fn words<'a>(text: &'a str, kind: &str) -> Result<Vec<&'a str>> {
    let mut words = text.trim_start_matches('\u{feff}').split_whitespace();
    let first = words.next();
    require!(first != Some(SECRET) || kind == SECRET, "this is a secret key; give the .pub file beside it");
    require!(first == Some(kind), "it does not start with {kind}");
    Ok(words.collect())
}

fn damaged() -> Error {
    Error("it is damaged".into())
}

/// What checks signatures. Its text form is what a `.pub` file holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct PublicKey([u8; 32]);

impl PublicKey {
    /// Whether this key signed `message` for `purpose`.
    pub(crate) fn signed(&self, purpose: &str, message: &[u8], signature: &[u8; 64]) -> bool {
        let (message, signature) = (digest(purpose, message), ed25519_dalek::Signature::from_bytes(signature));
        VerifyingKey::from_bytes(&self.0).is_ok_and(|key| key.verify_strict(&message, &signature).is_ok())
    }
}

/// What is signed. The purpose keeps a signature on a file from passing for one on a token.
fn digest(purpose: &str, message: &[u8]) -> [u8; 32] {
    blake3::derive_key(purpose, message)
}

impl fmt::Display for PublicKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{PUBLIC} {}", hex(&self.0))
    }
}

impl FromStr for PublicKey {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let [key] = words(text, PUBLIC)?[..] else { return Err(damaged()) };
        unhex(key).map(Self).ok_or_else(damaged)
    }
}

impl TryFrom<String> for PublicKey {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}

impl From<PublicKey> for String {
    fn from(key: PublicKey) -> Self {
        key.to_string()
    }
}

/// What signs. It is parsed from what [`SecretKey::save`] writes.
pub struct SecretKey(SigningKey);

impl SecretKey {
    /// A new one, from the system's random numbers.
    pub fn generate() -> Result<Self> {
        let mut seed = [0; 32];
        getrandom::fill(&mut seed).map_err(|cause| Error(format!("the system gives no random numbers: {cause}")))?;
        Ok(Self(SigningKey::from_bytes(&seed)))
    }

    /// Its public half.
    pub fn public(&self) -> PublicKey {
        PublicKey(self.0.verifying_key().to_bytes())
    }

    /// Writes a new file that on Unix has mode 0600 from the start. It never replaces one.
    pub fn save(&self, path: &Path) -> io::Result<()> {
        let folder = path.parent().filter(|folder| *folder != "").unwrap_or(".".as_ref());
        let mut file = tempfile::NamedTempFile::new_in(folder)?;
        writeln!(file, "{SECRET} {}", hex(self.0.as_bytes()))?;
        file.as_file().sync_all()?;
        file.persist_noclobber(path).map(drop).map_err(|failure| failure.error)
    }

    pub(crate) fn sign(&self, purpose: &str, message: &[u8]) -> [u8; 64] {
        self.0.sign(&digest(purpose, message)).to_bytes()
    }
}

impl FromStr for SecretKey {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let [seed] = words(text, SECRET)?[..] else { return Err(damaged()) };
        unhex(seed).map(|seed| Self(SigningKey::from_bytes(&seed))).ok_or_else(damaged)
    }
}

/// A key's signature on every byte of a file. Its text form is what a `.sig` file holds.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Signature {
    signer: PublicKey,
    bytes: [u8; 64],
}

impl Signature {
    /// Signs a file's bytes.
    pub fn of(file: &[u8], key: &SecretKey) -> Self {
        Self { signer: key.public(), bytes: key.sign(SIGNATURE, file) }
    }

    /// Who signed these bytes, unless they have changed since.
    pub fn check(&self, file: &[u8]) -> Result<PublicKey> {
        require!(
            self.signer.signed(SIGNATURE, file, &self.bytes),
            "the signature does not fit: the file has changed since it was signed"
        );
        Ok(self.signer)
    }
}

impl fmt::Display for Signature {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{SIGNATURE} {} {}", hex(&self.signer.0), hex(&self.bytes))
    }
}

impl FromStr for Signature {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let [signer, bytes] = words(text, SIGNATURE)?[..] else { return Err(damaged()) };
        unhex(signer)
            .zip(unhex(bytes))
            .map(|(signer, bytes)| Self { signer: PublicKey(signer), bytes })
            .ok_or_else(damaged)
    }
}
