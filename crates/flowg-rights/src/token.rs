//! Chains of grants, each signed by the holder of the one before it.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::key::{hex, unhex};
use crate::{Error, Grant, PublicKey, Result, SecretKey, require};

const FORMAT: &str = "flowg-token-1";
const MAX_LINKS: usize = 16;
const MAX_BYTES: usize = 1 << 16;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Link {
    holder: PublicKey,
    grant: Grant,
    signature: String,
}

/// Rights for the files that one key signs. Its text form is JSON.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Token {
    format: String,
    root: PublicKey,
    links: Vec<Link>,
}

/// What a link's signature covers. The signature before it ties it to its place.
fn message(before: Option<&Link>, holder: PublicKey, grant: &Grant) -> Vec<u8> {
    serde_json::to_vec(&(before.map(|link| &link.signature), holder, grant)).expect("all of it is plain data")
}

impl Token {
    /// A token that counts wherever `key` is trusted.
    pub fn issue(key: &SecretKey, holder: PublicKey, grant: Grant) -> Self {
        Self { format: FORMAT.into(), root: key.public(), links: vec![] }.extended(key, holder, grant)
    }

    fn extended(mut self, key: &SecretKey, holder: PublicKey, grant: Grant) -> Self {
        let signature = hex(&key.sign(FORMAT, &message(self.links.last(), holder, &grant)));
        self.links.push(Link { holder, grant, signature });
        self
    }

    /// Hands a part of it on, under its holder's `key`. Limits that `grant` does not set stay as they are.
    pub fn delegate(&self, key: &SecretKey, holder: PublicKey, grant: Grant) -> Result<Self> {
        let grants = self.verify(&[self.root], key.public(), crate::grant::now())?;
        let token = self.clone().extended(key, holder, grant.inheriting(&grants[grants.len() - 1]));
        token.verify(&[self.root], holder, 0).map(|_| token)
    }

    /// Its grants, of which there is at least one.
    pub(crate) fn verify(&self, trusted: &[PublicKey], user: PublicKey, now: u64) -> Result<Vec<Grant>> {
        require!((1..=MAX_LINKS).contains(&self.links.len()), "a token has 1 to {MAX_LINKS} links");
        require!(trusted.contains(&self.root), "the token comes from a key that is not trusted: {}", self.root);
        let mut before: Option<&Link> = None;
        for (link, number) in self.links.iter().zip(1..) {
            let (issuer, message) =
                (before.map_or(self.root, |link| link.holder), message(before, link.holder, &link.grant));
            let is_signed = unhex(&link.signature).is_some_and(|signature| issuer.signed(FORMAT, &message, &signature));
            require!(is_signed, "link {number} of the token is changed, out of order or signed by the wrong key");
            if let Some(Err(cause)) = before.map(|wider| link.grant.check_within(&wider.grant)) {
                return Err(Error(format!("link {number} of the token is wider than the one before it: {cause}")));
            } else if let Some(end) = link.grant.expires.filter(|&end| end <= now) {
                return Err(Error(format!("link {number} of the token expired {} s ago", now - end)));
            }
            before = Some(link);
        }
        let holder = before.map_or(self.root, |link| link.holder);
        require!(holder == user, "the token is for {holder}, and not for {user}");
        Ok(self.links.iter().map(|link| link.grant.clone()).collect())
    }
}

impl fmt::Display for Token {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&serde_json::to_string_pretty(self).map_err(|_| fmt::Error)?)
    }
}

impl FromStr for Token {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        require!(text.len() <= MAX_BYTES, "a token has at most {MAX_BYTES} bytes");
        let token: Self = serde_json::from_str(text.trim_start_matches('\u{feff}'))
            .map_err(|cause| Error(format!("it is no token: {cause}")))?;
        require!(token.format == FORMAT, "it is a {:?}, and this flowg reads {FORMAT}", token.format);
        Ok(token)
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    fn grant(read: &str) -> Grant {
        Grant::new().read(read).unwrap()
    }

    fn limited(grant: Grant) -> Grant {
        Grant { expires: Some(2_000), ..grant.device("cpu").max_joules(5.0) }
    }

    /// The holder of a token can sign whatever it likes, without the checks of `delegate`.
    #[test]
    fn a_link_that_is_well_signed_still_cannot_widen() {
        let [owner, first, second] = [(); 3].map(|()| SecretKey::generate().unwrap());
        let token = Token::issue(
            &owner,
            first.public(),
            limited(grant("/data").host("a.test:443").unwrap().device("vulkan:0")),
        );
        let verdict = |grant| {
            token.clone().extended(&first, second.public(), grant).verify(&[owner.public()], second.public(), 1_000)
        };
        assert!(verdict(limited(grant("/data/part").host("A.test:443").unwrap())).is_ok());
        let climbing: Grant =
            serde_json::from_str(&serde_json::to_string(&limited(grant("/data/UP"))).unwrap().replace("UP", ".."))
                .unwrap();
        for (wider, cause) in [
            (limited(grant("/")), "adds reading"),
            (limited(grant("/database")), "adds reading"),
            (climbing, "adds reading"),
            (limited(Grant::new().write("/data").unwrap()), "adds writing"),
            (limited(Grant::new().host("a.test").unwrap()), "adds the host"),
            (limited(Grant::new().kernels(true)), "adds custom kernels"),
            (limited(Grant::new()).device("vulkan"), "adds the device \"vulkan\""),
            (Grant { devices: None, ..limited(Grant::new()) }, "adds all devices"),
            (limited(Grant::new()).expiring(Duration::ZERO), "expires later"),
            (Grant { expires: None, ..limited(Grant::new()) }, "expires later"),
            (limited(Grant::new()).max_joules(5.000_001), "more energy"),
            (Grant { microjoules: None, ..limited(Grant::new()) }, "more energy"),
        ] {
            let error = verdict(wider).unwrap_err().to_string();
            assert!(error.starts_with("link 2 of the token is wider") && error.contains(cause), "{cause}: {error}");
        }
    }

    #[test]
    fn a_chain_holds_only_whole_in_order_in_time_and_for_its_holder() {
        let [owner, first, second, stranger] = [(); 4].map(|()| SecretKey::generate().unwrap());
        let start = Token::issue(&owner, first.public(), limited(grant("/data")));
        let token = start.clone().extended(&first, first.public(), limited(grant("/data/a")));
        let token = token.extended(&first, first.public(), limited(grant("/data/a"))).extended(
            &first,
            second.public(),
            limited(grant("/data/a/b")),
        );
        let refusal =
            |token: &Token, now| token.verify(&[owner.public()], second.public(), now).unwrap_err().to_string();
        let edited = |edit: fn(&mut Vec<Link>)| {
            let mut token = token.clone();
            edit(&mut token.links);
            refusal(&token, 0)
        };
        assert_eq!(
            token
                .to_string()
                .parse::<Token>()
                .unwrap()
                .verify(&[owner.public()], second.public(), 1_999)
                .unwrap()
                .len(),
            4
        );
        assert_eq!(refusal(&token, 2_003), "link 1 of the token expired 3 s ago");
        assert!(edited(|links| links.swap(1, 2)).starts_with("link 2 of the token is changed, out of order"));
        assert!(edited(|links| _ = links.remove(2)).starts_with("link 3 of the token is changed"));
        assert!(
            edited(|links| links[3].grant = limited(grant("/data/a"))).starts_with("link 4 of the token is changed")
        );
        assert!(edited(|links| _ = links.pop()).starts_with("the token is for"));
        assert!(edited(Vec::clear).starts_with("a token has 1 to 16 links"));
        let forged = start.extended(&stranger, second.public(), limited(grant("/data")));
        assert!(refusal(&forged, 0).contains("signed by the wrong key"));
        assert!(refusal(&Token::issue(&stranger, second.public(), grant("/")), 0).contains("not trusted"));
    }
}
