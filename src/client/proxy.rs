//! Which proxy, if any, stands before the API server. The rules are client-go's.
//!
//! A proxy's URL may hold a password, so no message repeats it.

use std::net::IpAddr;

use http::Uri;
use hyper_util::client::proxy::matcher::{Intercept, Matcher};

use crate::Error;

pub(super) fn choose(config: &kube::Config) -> Result<Option<Intercept>, Error> {
    decide(&config.cluster_url, config.proxy_url.as_ref(), |name| std::env::var(name).ok())
}

fn decide(
    server: &Uri,
    configured: Option<&Uri>,
    environment: impl Fn(&str) -> Option<String>,
) -> Result<Option<Intercept>, Error> {
    let variable = |name: &str| {
        let values = [name, &name.to_lowercase()].map(&environment);
        values.into_iter().flatten().find(|value| !value.is_empty())
    };
    // kube copies HTTPS_PROXY into a configuration that names no proxy. NO_PROXY applies to such a copy,
    // and not to a proxy that the kubeconfig names.
    let copied = variable("HTTPS_PROXY").and_then(|value| value.parse::<Uri>().ok());
    if let Some(named) = configured.filter(|it| Some(*it) != copied.as_ref()) {
        return parse("proxy URL", named.to_string(), server).map(Some);
    }
    let name = if server.scheme_str() == Some("http") { "HTTP_PROXY" } else { "HTTPS_PROXY" };
    let is_direct = is_loopback(server) || is_exempt(server, &variable("NO_PROXY").unwrap_or_default());
    variable(name).filter(|_| !is_direct).map(|url| parse(name, url, server)).transpose()
}

fn parse(setting: &'static str, url: String, server: &Uri) -> Result<Intercept, Error> {
    // A password may hold an `@`. Go ends the credentials at the last one and the matcher at the first, so
    // all but the last are encoded.
    let url = url.replacen('@', "%40", url.matches('@').count().saturating_sub(1));
    let is_usable = |proxy: &Intercept| {
        let uri = proxy.uri();
        // A `/` in a password would make the text before it the host and port.
        let ends_host = |(_, rest): (&str, &str)| rest.starts_with(uri.host().unwrap_or_default());
        matches!(uri.scheme_str(), Some("http" | "https" | "socks5" | "socks5h"))
            && url.split_once('@').is_none_or(ends_host)
    };
    Matcher::builder().all(&url).build().intercept(server).filter(is_usable).ok_or_else(|| Error::Setting {
        setting,
        problem: "expected http://, https:// or socks5://, then [USER:PASSWORD@]HOST[:PORT], percent-encoded"
            .into(),
    })
}

fn host_of(server: &Uri) -> &str {
    server.host().unwrap_or_default().trim_matches(['[', ']'])
}

fn is_loopback(server: &Uri) -> bool {
    let host = host_of(server);
    host.eq_ignore_ascii_case("localhost")
        || host.parse().is_ok_and(|ip: IpAddr| ip.to_canonical().is_loopback())
}

/// The matcher reads `NO_PROXY` as curl does, so Go's own forms are rewritten for it.
fn is_exempt(server: &Uri, no_proxy: &str) -> bool {
    let port = server.port_u16().unwrap_or(if server.scheme_str() == Some("http") { 80 } else { 443 });
    no_proxy.split(',').map(str::trim).any(|entry| {
        let hosts = match entry.rsplit_once(':') {
            Some((hosts, only)) if hosts.ends_with(']') || !hosts.contains(':') => {
                if only.parse() != Ok(port) {
                    return false;
                }
                hosts.trim_matches(['[', ']'])
            }
            _ => entry,
        };
        let hosts = hosts.strip_prefix('*').filter(|rest| rest.starts_with('.')).unwrap_or(hosts);
        // `.example.com` covers what is below example.com, and not that name itself.
        let is_parent = hosts.strip_prefix('.').is_some_and(|it| it.eq_ignore_ascii_case(host_of(server)));
        let matcher = Matcher::builder().all("http://proxy").no(hosts).build();
        entry == "*" || (!is_parent && matcher.intercept(server).is_none())
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn via(server: &str, named: Option<&str>, variables: &[(&str, &str)]) -> Result<Option<String>, Error> {
        let environment = |name: &str| variables.iter().find(|it| it.0 == name).map(|it| it.1.to_owned());
        let named = named.map(|url| url.parse().unwrap());
        let proxy = decide(&server.parse().unwrap(), named.as_ref(), environment)?;
        Ok(proxy.map(|it| it.uri().authority().unwrap().to_string()))
    }

    #[test]
    fn no_proxy_is_read_as_go_reads_it() {
        for (server, no_proxy, is_direct) in [
            ("api.example.com", "", false),
            ("api.example.com", "other, API.example.com", true),
            ("api.example.com", "example.com", true),
            ("api.example.com", ".example.com", true),
            ("api.example.com", "*.example.com", true),
            ("api.example.com", "ample.com", false),
            ("example.com", ".example.com", false),
            ("api.example.com", "example.com:443", true),
            ("api.example.com:6443", "example.com:443", false),
            ("10.96.0.1", "10.0.0.0/8", true),
            ("10.96.0.1", "10.0.0.0/16", false),
            ("10.96.0.1:6443", "10.96.0.1:6443", true),
            ("10.96.0.1", "*", true),
            ("[fd00::1]", "fd00::/8", true),
            ("[fd00::1]", "fd00::1", true),
            ("[fd00::1]:6443", "[fd00::1]:6443", true),
            ("localhost:6443", "", true),
            ("127.0.0.2", "", true),
            ("[::1]", "", true),
        ] {
            let variables = [("HTTPS_PROXY", "http://proxy:3128"), ("no_proxy", no_proxy)];
            // In a pod kube copies nothing.
            for copied in [None, Some(variables[0].1)] {
                let proxy = via(&format!("https://{server}"), copied, &variables).unwrap();
                assert_eq!(proxy.is_none(), is_direct, "{server} with {no_proxy}");
            }
        }
    }

    #[test]
    fn a_named_proxy_wins_and_the_scheme_picks_the_variable() {
        let variables = [("HTTPS_PROXY", ""), ("https_proxy", "secure:1"), ("HTTP_PROXY", "u:p@ss@plain:2")];
        assert_eq!(via("https://api", None, &variables).unwrap().unwrap(), "secure:1");
        assert_eq!(via("http://api", Some("secure:1"), &variables).unwrap().unwrap(), "plain:2");
        assert_eq!(via("https://api", None, &[("ALL_PROXY", "all:1")]).unwrap(), None);
        let named = via("https://localhost", Some("socks5://named:3"), &[("NO_PROXY", "*"), variables[1]]);
        assert_eq!(named.unwrap().unwrap(), "named:3");
    }

    #[test]
    fn a_bad_url_is_refused_and_not_repeated() {
        for url in ["ftp://me:hunter2@proxy", "http://me:hunter2 @proxy", "http://me:2/hunter2@proxy"] {
            let message = via("https://api", None, &[("HTTPS_PROXY", url)]).unwrap_err().to_string();
            assert!(message.contains("HTTPS_PROXY") && !message.contains("hunter2"), "{message}");
        }
    }
}
