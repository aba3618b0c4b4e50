//! What each release of SGLang can do.

use crate::config::{Capabilities, RankCarrier, RouteCapabilities};
use crate::engine::version::Version;

pub const OLDEST: Version = Version::new(0, 5, 5);

pub fn capabilities(version: Version) -> Capabilities {
    let since = |patch| version >= Version::new(0, 5, patch);
    let rank_field = RankCarrier::Field(if since(10) { "routed_dp_rank" } else { "data_parallel_rank" });
    let salt_field = Some("cache_salt");
    let messages = RouteCapabilities {
        // Before it had fields of its own, the route passed its headers on to the chat route.
        rank: if since(22) { Some(rank_field) } else { since(10).then_some(RankCarrier::Header) },
        splits: since(22),
        salt_field: salt_field.filter(|_| version >= Version::new(1, 0, 0)),
    };
    Capabilities {
        completions: RouteCapabilities {
            rank: (version >= Version::new(0, 5, 6).post(2)).then_some(rank_field),
            splits: true,
            salt_field,
        },
        responses: RouteCapabilities { rank: since(20).then_some(rank_field), splits: since(20), salt_field },
        messages: since(9).then_some(messages),
        generate: Some(RouteCapabilities {
            rank: Some(rank_field),
            splits: true,
            salt_field: if since(18) { salt_field } else { Some("extra_key") },
        }),
        ranks_legs_apart: since(10),
        takes_transfer_id: false,
    }
}
