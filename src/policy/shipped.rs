//! The scripts that are compiled in, so that an installed binary needs no files.

pub struct Shipped {
    pub name: &'static str,
    pub script: &'static str,
    pub cases: &'static str,
}

macro_rules! shipped {
    ($($name:literal),+) => {
        [$(Shipped {
            name: $name,
            script: include_str!(concat!("../../policies/", $name, ".rhai")),
            cases: include_str!(concat!("../../policies/", $name, ".test.toml")),
        }),+]
    };
}

macro_rules! baselines {
    ($($name:literal),+) => {
        [$(Shipped {
            name: concat!("baseline/", $name),
            script: include_str!(concat!("../../policies/baselines/", $name, ".rhai")),
            cases: include_str!(concat!("../../policies/baselines/", $name, ".test.toml")),
        }),+]
    };
}

/// Other routers' rules, for `replay` to compare with.
pub const BASELINES: &[Shipped] = &baselines!["llm-d", "dynamo", "lmetric", "sglang-router"];

pub fn find(name: &str) -> Option<&'static Shipped> {
    SHIPPED.iter().chain(BASELINES).find(|shipped| shipped.name.eq_ignore_ascii_case(name))
}

/// The default comes first, and the request hooks last.
pub const SHIPPED: &[Shipped] = &shipped![
    "cache_aware",
    "round_robin",
    "rank_pinned",
    "least_loaded",
    "power_of_two",
    "canary",
    "tenant_pinned",
    "long_context",
    "sticky_sessions",
    "priority",
    "fair_share",
    "same_zone",
    "skip_short_prefill",
    "rollout_groups",
    "cap_tokens",
    "default_fields",
    "choose_model",
    "batch_traffic",
    "guard"
];
