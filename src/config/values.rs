//! Values that the file spells as text: periods, sizes, addresses and URLs.

use std::fmt;
use std::net::{IpAddr, SocketAddr, ToSocketAddrs};
use std::str::FromStr;
use std::time::Duration;

use ipnet::IpNet;
use schemars::JsonSchema;
use serde::de::{DeserializeOwned, Error, IntoDeserializer};
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use url::Url;

/// A length of time, such as "250ms", "30s" or "2h".
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
pub struct Period(pub Duration);

impl Period {
    pub const fn seconds(seconds: u64) -> Self {
        Self(Duration::from_secs(seconds))
    }

    pub fn as_seconds(self) -> f64 {
        self.0.as_secs_f64()
    }
}

impl TryFrom<String> for Period {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        // Past a year, a deadline could overflow the clock.
        let sensible = |period: &Duration| !period.is_zero() && period.as_secs() <= 366 * 86_400;
        let period = humantime::parse_duration(&text.to_lowercase()).ok().filter(sensible);
        period.map(Self).ok_or_else(|| format!("`{text}` is not a time above zero and within a year, such as \"30s\""))
    }
}

/// For the defaults in the schema.
impl Serialize for Period {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl fmt::Display for Period {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        humantime::format_duration(self.0).fmt(f)
    }
}

/// A number of bytes, or text such as "64MiB".
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize, JsonSchema)]
#[schemars(extend("type" = ["string", "integer"]))]
pub struct Size(#[schemars(with = "String")] bytesize::ByteSize);

impl Size {
    pub const fn mib(count: u64) -> Self {
        Self(bytesize::ByteSize::mib(count))
    }

    pub fn bytes(self) -> usize {
        self.0.as_u64() as usize
    }
}

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// An address such as "10.0.0.5", or a range such as "10.0.0.0/24".
#[derive(Clone, Copy, Debug, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
pub struct Network(#[schemars(with = "String")] IpNet);

impl Network {
    /// A listener on `[::]` sees IPv4 clients under mapped addresses, which count as their own.
    pub fn contains(self, address: IpAddr) -> bool {
        self.0.contains(&address.to_canonical())
    }
}

impl TryFrom<String> for Network {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let network = text.parse().ok().or_else(|| text.parse::<IpAddr>().ok().map(IpNet::from));
        network.map(Self).ok_or_else(|| format!("`{text}` is not an address or a range, such as \"10.0.0.0/24\""))
    }
}

/// `http://host:port` or `https://host:port`, with an optional path prefix.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
pub struct WorkerUrl(#[schemars(with = "String")] Url);

impl WorkerUrl {
    pub fn as_str(&self) -> &str {
        self.0.as_str().trim_end_matches('/')
    }

    pub fn is_tls(&self) -> bool {
        self.0.scheme() == "https"
    }

    /// An IPv6 address comes in brackets.
    pub fn host(&self) -> &str {
        self.0.host_str().unwrap_or_default()
    }

    pub fn port(&self) -> u16 {
        self.0.port_or_known_default().unwrap_or_default()
    }

    pub fn authority(&self) -> &str {
        self.0.authority()
    }

    /// The same, with an address for its host.
    pub fn at(&self, address: IpAddr) -> Self {
        let mut url = self.0.clone();
        url.set_ip_host(address).expect("an HTTP URL has a host");
        Self(url)
    }

    /// The same host, at another port that speaks plain HTTP.
    pub fn plain_at_port(&self, port: u16) -> Self {
        format!("http://{}:{port}", self.host()).parse().expect("a URL's host and a port make a URL")
    }

    /// This URL's host in place of one that only makes sense on the host that has named it, such as `0.0.0.0`.
    pub fn resolve_host<'a>(&'a self, named: &'a str) -> &'a str {
        let address = named.trim_matches(['[', ']']).parse::<IpAddr>();
        let is_local = address.is_ok_and(|ip| ip.is_unspecified() || ip.is_loopback());
        if is_local || matches!(named, "*" | "localhost") { self.host() } else { named }
    }

    /// Another listener of this server, from the URL that the server gives for it. It keeps this URL's scheme, so that
    /// a key which travels by TLS goes on doing so.
    pub fn sibling(&self, named: &Self) -> Option<Self> {
        let mut url = self.0.clone();
        url.set_host(Some(self.resolve_host(named.host()))).ok()?;
        url.set_port(Some(named.port())).ok()?;
        Some(Self(url))
    }

    pub fn prefix(&self) -> &str {
        self.0.path().trim_end_matches('/')
    }
}

impl FromStr for WorkerUrl {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let expected = "a worker's URL looks like http://host:port";
        let mut url = Url::parse(text).map_err(|error| format!("{expected} ({error})"))?;
        if !matches!(url.scheme(), "http" | "https") || url.query().is_some() || url.fragment().is_some() {
            return Err(expected.into());
        }
        if url.authority().contains('@') {
            return Err("a worker's URL holds no credentials; use the pool's `api_key`".into());
        }
        // SDKs take a base URL that ends in /v1, which our routes already start with.
        let path = url.path().trim_end_matches('/');
        let prefix = path.strip_suffix("/v1").unwrap_or(path).to_owned();
        url.set_path(&prefix);
        Ok(Self(url))
    }
}

impl From<SocketAddr> for WorkerUrl {
    fn from(address: SocketAddr) -> Self {
        format!("http://{}", SocketAddr::new(address.ip(), address.port())).parse().expect("an address makes a URL")
    }
}

impl TryFrom<String> for WorkerUrl {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

/// Reading drops a final `/v1`, so a prefix that ends in one needs another.
impl Serialize for WorkerUrl {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(&format_args!("{self}{}", if self.prefix().ends_with("/v1") { "/v1" } else { "" }))
    }
}

impl fmt::Display for WorkerUrl {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(self.as_str())
    }
}

/// Reads `host:port`, where the host may be a name such as `localhost`.
pub fn parse_address(text: &str) -> Result<SocketAddr, String> {
    let addresses = text.to_socket_addrs().map_err(|error| format!("`{text}` is not host:port ({error})"))?;
    addresses.min_by_key(SocketAddr::is_ipv6).ok_or_else(|| format!("`{text}` has no address"))
}

pub(super) fn address<'de, D: Deserializer<'de>>(input: D) -> Result<SocketAddr, D::Error> {
    parse_address(&String::deserialize(input)?).map_err(D::Error::custom)
}

pub(super) fn weight<'de, D: Deserializer<'de>>(input: D) -> Result<Option<f64>, D::Error> {
    let weight = Some(f64::deserialize(input)?).filter(|weight| (0.0..f64::INFINITY).contains(weight));
    weight.map(Some).ok_or_else(|| D::Error::custom("a weight is 0 or more"))
}

pub(super) fn share<'de, D: Deserializer<'de>>(input: D) -> Result<Option<f64>, D::Error> {
    let share = Some(f64::deserialize(input)?).filter(|share| share.is_normal() && *share > 0.0);
    share.map(Some).ok_or_else(|| D::Error::custom("a share is a number above 0"))
}

/// Lets people write `vLLM` and `SGLang` as those projects do.
pub(super) fn any_case<'de, D: Deserializer<'de>, T: DeserializeOwned>(input: D) -> Result<Option<T>, D::Error> {
    T::deserialize(String::deserialize(input)?.to_lowercase().into_deserializer()).map(Some)
}
