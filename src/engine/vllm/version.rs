//! What each release of vLLM can do.

use crate::config::{Capabilities, RankCarrier, RouteCapabilities};
use crate::engine::version::Version;

pub const OLDEST: Version = Version::new(0, 11, 0);

pub fn capabilities(version: Version) -> Capabilities {
    let since = |minor, patch| version >= Version::new(0, minor, patch);
    let rank = since(11, 1).then_some(RankCarrier::Header);
    let salt_field = Some("cache_salt");
    let messages = RouteCapabilities { rank, splits: since(19, 0), salt_field: salt_field.filter(|_| since(27, 0)) };
    Capabilities {
        completions: RouteCapabilities { rank, splits: true, salt_field },
        responses: RouteCapabilities { rank: rank.filter(|_| since(33, 0)), splits: since(19, 0), salt_field },
        messages: since(11, 1).then_some(messages),
        generate: None,
        ranks_legs_apart: true,
        takes_transfer_id: since(16, 0),
    }
}
