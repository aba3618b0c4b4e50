//! Takes a request from a pool that cannot serve it to the next place of its itinerary.

use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use futures::stream::FuturesUnordered;

use super::client::Client;
use super::itinerary::{Itinerary, Setback};
use super::search::{self, Search};
use crate::control::{Destination, Gateway, ServedPool, Settings};
use crate::error::Refusal;
use crate::request::Request;
use crate::scheduler::Placement;

/// How soon a request that is past `spill_after` looks again for a fallback, if none could take it.
const LOOK_AGAIN: Duration = Duration::from_secs(1);

/// Why a request leaves its pool.
pub enum Departure {
    After(Setback),
    /// It has been given its targets at a fallback.
    Spill(Box<Transfer>),
}

/// A request at the place that it has gone on to.
pub struct Transfer {
    pub place: Destination,
    pub setback: Setback,
    pub search: Search,
    pub placement: Option<Placement>,
}

/// What it takes to send one request on.
pub struct Traveller<'a> {
    pub gateway: &'a Gateway,
    pub settings: &'a Settings,
    pub client: &'a Client,
    pub itinerary: &'a Itinerary,
    pub request: Arc<Request>,
}

impl Traveller<'_> {
    /// `None` if the place that the request meant to leave for has gone meanwhile.
    pub async fn leave(&self, departure: Departure) -> Result<Option<Transfer>, Refusal> {
        let setback = match departure {
            Departure::After(setback) => setback,
            Departure::Spill(transfer) => return Ok(Some(*transfer)),
        };
        let snapshot = self.gateway.snapshot.load_full();
        let Some((place, served)) = self.itinerary.next(&snapshot, &self.request) else { return Ok(None) };
        let search = self.search_at(place, served.clone()).await?;
        Ok(Some(Transfer { place: place.clone(), setback, search, placement: None }))
    }

    /// Ends when a request that is waiting in a queue should leave it.
    pub async fn impatience(&self) -> Departure {
        let is_stranded =
            self.gateway.wait_until(|snapshot| self.itinerary.obstacle(snapshot, &self.request).is_some());
        tokio::select! {
            () = is_stranded => Departure::After(Setback::NoWorker),
            transfer = self.spill() => Departure::Spill(transfer.into()),
        }
    }

    /// A request keeps its place in its own queue until a fallback has room, so spilling never makes it wait longer.
    /// It joins the queue of one more fallback after each `spill_after`.
    async fn spill(&self) -> Transfer {
        let Some(spill_after) = self.itinerary.spill_after else { return std::future::pending().await };
        tokio::time::sleep(spill_after.0).await;
        loop {
            let mut waits = FuturesUnordered::new();
            for (turn, (place, served)) in
                (0..).zip(self.itinerary.spillways(&self.gateway.snapshot.load(), &self.request))
            {
                waits.push(self.place_after(spill_after.0 * turn, place.clone(), served.clone()));
            }
            while let Some(outcome) = waits.next().await {
                if let Ok(transfer) = outcome {
                    return transfer;
                }
            }
            tokio::time::sleep(LOOK_AGAIN).await;
        }
    }

    async fn place_after(
        &self,
        delay: Duration,
        place: Destination,
        served: Arc<ServedPool>,
    ) -> Result<Transfer, Refusal> {
        tokio::time::sleep(delay).await;
        let mut search = self.search_at(&place, served).await?;
        let placement = search.place(self.gateway).await?;
        Ok(Transfer { place, setback: Setback::Spilled, search, placement: Some(placement) })
    }

    async fn search_at(&self, place: &Destination, served: Arc<ServedPool>) -> Result<Search, Refusal> {
        let mut request = search::with_body(&self.request, self.request.body.text().clone())?;
        request.model = Some(place.model.to_string());
        // A rank names one of the route's workers.
        request.rank = None;
        Search::start(self.settings, self.client.is_trusted(), served, request.into(), Some(place.pool.clone())).await
    }
}
