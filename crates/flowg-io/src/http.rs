//! What every HTTP client in flowg starts from.

use std::io;
use std::time::Duration;

use ureq::config::ConfigBuilder;
use ureq::tls::{PemItem, RootCerts, TlsConfig, parse_pem};
use ureq::typestate::AgentScope;

/// Variables that name a file of the certificates to trust, in place of Mozilla's.
const BUNDLES: [&str; 3] = ["SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"];

/// A client's settings: its certificates, its name, and its time to connect and to get an answer.
pub fn http_agent_config() -> io::Result<ConfigBuilder<AgentScope>> {
    #[allow(deprecated, reason = "the other provider adds post-quantum key exchange, and minutes of C to each build")]
    let provider = rustls::crypto::ring::default_provider().into();
    let mut tls = TlsConfig::builder().unversioned_rustls_crypto_provider(provider);
    if let Some((name, path)) =
        BUNDLES.iter().find_map(|name| Some((name, std::env::var_os(name).filter(|path| !path.is_empty())?)))
    {
        let bundle =
            std::fs::read(&path).map_err(|cause| io::Error::other(format!("{name}={}: {cause}", path.display())))?;
        let certificate =
            |item| if let Ok(PemItem::Certificate(certificate)) = item { Some(certificate) } else { None };
        tls =
            tls.root_certs(RootCerts::new_with_certs(&parse_pem(&bundle).filter_map(certificate).collect::<Vec<_>>()));
    }
    let seconds = |count| Some(Duration::from_secs(count));
    Ok(ureq::Agent::config_builder()
        .tls_config(tls.build())
        .user_agent(concat!("flowg/", env!("CARGO_PKG_VERSION")))
        .timeout_resolve(seconds(15))
        .timeout_connect(seconds(15))
        .timeout_recv_response(seconds(60)))
}
