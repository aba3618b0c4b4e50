//! Makes tenants' counts outlast the process: in a file, in the replicas' store, and across an upgrade.

mod file;
mod record;

use std::path::Path;
use std::sync::Arc;

use futures::future::join_all;

pub use self::record::Handover;
use super::farewell::Farewell;
use crate::control::{Gateway, Snapshot};
use crate::replicas::Store;
use crate::supervise::supervise;

/// Enters the counts that former processes have saved, and starts the tasks that save and share this one's.
pub fn start(gateway: &Arc<Gateway>, config: Option<&Path>, farewell: &Farewell) {
    let folder = file::folder(config);
    if let Some(folder) = &folder {
        file::load(folder, gateway);
    }
    let inputs = (gateway.clone(), folder, farewell.clone());
    farewell.awaits(supervise("saving the tenants' counts", inputs, file::keep_saved));
    farewell.awaits(supervise("sharing the tenants' counts", (gateway.clone(), farewell.clone()), keep_shared));
}

/// Shares the counts through whichever store the config names, while a tenant has a limit.
async fn keep_shared((gateway, farewell): (Arc<Gateway>, Farewell)) {
    let gateway = &*gateway;
    let link = &gateway.replicas.quotas;
    let share = |store: Option<Store>| async move {
        link.rejoin(gateway);
        if let Some(store) = store {
            link.run(&store, gateway).await;
        }
    };
    let last_round = async {
        farewell.begun().await;
        if store_for_limits(&gateway.snapshot.load()).is_some() {
            let quotas = gateway.limited_quotas();
            join_all(quotas.iter().map(|quota| link.sync(quota))).await;
        }
    };
    tokio::select! {
        _ = gateway.follow(store_for_limits, share) => {}
        () = last_round => {}
    }
}

fn store_for_limits(snapshot: &Snapshot) -> Option<Store> {
    let settings = &snapshot.settings;
    settings.store.clone().filter(|_| settings.tenants.values().any(|tenant| tenant.allowance.is_limited()))
}
