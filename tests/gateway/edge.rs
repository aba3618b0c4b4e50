//! The edge: browsers and trusted proxies.
