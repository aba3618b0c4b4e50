//! From the name that a client has asked for to a pool.

use std::sync::Arc;

use http::StatusCode;
use pingora::http::RequestHeader;

use super::exchange::Exchange;
use super::itinerary::{Itinerary, Setback};
use super::search::{self, Search};
use super::stored::{self, Holder, STORED_RESPONSES};
use crate::control::{PublicModel, ServedPool, Snapshot, Tenant, unknown_model};
use crate::error::{Refusal, excerpt};
use crate::request::route::stored_response_id;
use crate::request::{Kind, Request, conversation};

impl Exchange {
    /// Refuses a model that the tenant may not use. This comes before its limits are charged.
    pub fn permit(&mut self, request: &Request) -> Result<(), Refusal> {
        self.account.name_model(&self.pipeline.gateway.snapshot.load(), request.model.as_deref());
        check_model(self.client.tenant.as_deref(), request)
    }

    /// Finds the request's pool, and refuses what no worker there could be sent.
    pub async fn route(&mut self, head: &RequestHeader, mut request: Arc<Request>) -> Result<Search, Refusal> {
        let gateway = &self.pipeline.gateway;
        let (public, is_unknown) = {
            let snapshot = gateway.snapshot.load();
            let name = request.model.as_deref();
            let public = name.and_then(|name| snapshot.public(name)).cloned();
            let is_unknown = public.is_none() && !self.account.summary.is_model_listed;
            (public, name.filter(|name| is_unknown && snapshot.is_unknown(name)))
        };
        if let Some(model) = is_unknown {
            Box::pin(gateway.look_for_model(model)).await;
            self.account.name_model(&gateway.snapshot.load(), Some(model));
        }

        let fetches = stored_response_id(&head.method, head.uri.path());
        let follows = request.string("previous_response_id").filter(|_| request.route.kind == Kind::Responses);
        let holder = match follows.as_deref().or(fetches) {
            Some(id) => Box::pin(STORED_RESPONSES.holder_of(id, &request, &self.client, gateway)).await?,
            None => None,
        };
        let mut bound = holder.as_ref().map(|holder| holder.pool.clone());
        match (&public, &holder) {
            (Some(public), _) => {
                let (pool, model) = self.choose_route(public, &request, holder.as_ref())?;
                bound = Some(pool);
                request = renamed(request, &model)?;
            }
            (None, Some(holder)) if let Some(id) = fetches => self.recall(id, holder),
            (None, _) => {}
        }
        let served = search::pool_for(&self.pipeline.gateway, &request, bound.as_deref(), &[]);
        let served = served.map_err(|refusal| fetches.map_or(refusal, stored::not_found))?;
        if request.model.is_none() && fetches.is_none() {
            check_pool(self.client.tenant.as_deref(), &served)?;
        }
        if served.is_hosted
            && public.is_none()
            && fetches.is_none()
            && request.model.as_ref().is_none_or(|model| !served.models.contains_key(model))
        {
            // Nothing else may spend its key.
            return Err(unknown_model(request.model.as_deref().unwrap_or_default()));
        }
        self.routed(&served);
        let mut search = Search::start(&self.settings, self.client.is_trusted(), served, request, bound).await?;
        if self.settings.destinations.as_ref().is_some_and(|to| to.recording.is_some()) {
            self.account.record_prompt(search.request(), &search.served.pool, &self.settings.config);
        }
        search.routing.worker = holder.map(|holder| holder.worker);
        Ok(search)
    }

    /// Has a stored response fetched under the name that it was made under.
    fn recall(&mut self, id: &str, holder: &Holder) {
        let snapshot = self.pipeline.gateway.snapshot.load();
        self.account.name_model(&snapshot, holder.name.as_deref());
        if let Some(name) = holder.name.as_ref().filter(|_| holder.model.is_some()) {
            self.handling.is_fallback = snapshot.public(name).is_none_or(|public| public.is_fallback(&holder.pool));
            self.handling.public_name = Some(name.clone());
        }
        if holder.is_uncounted {
            self.handling.background = Some(id.into());
        }
    }

    /// Gives the pool and the workers' name for a request under a public name.
    fn choose_route(
        &mut self,
        public: &PublicModel,
        request: &Request,
        holder: Option<&Holder>,
    ) -> Result<(Arc<str>, Arc<str>), Refusal> {
        self.handling.public_name = Some(public.name.clone());
        let place = match holder {
            // Only its worker has the earlier response, whatever the weights now say.
            Some(holder) => {
                let in_pool = || public.destinations().filter(|place| place.pool == holder.pool);
                let same = in_pool().find(|place| Some(&place.model) == holder.model.as_ref());
                let place = same.or_else(|| in_pool().next()).ok_or_else(|| {
                    Refusal::invalid("The previous response was made by a model that this name does not lead to.")
                })?;
                self.handling.is_fallback = public.is_fallback(&place.pool);
                place.clone()
            }
            None if !public.is_split() && public.fallbacks.is_empty() => public.route(0).clone(),
            None => {
                let conversation = if public.is_split() { conversation::key(request) } else { 0 };
                self.itinerary.insert(Itinerary::new(public, conversation).into()).current.clone()
            }
        };
        self.account.summary.worker_model = Some(place.model.clone());
        Ok((place.pool, place.model))
    }
}

/// The request as it stands for the pool that `snapshot` would put it to first, with a sentence on each step there.
pub fn preview<'a>(
    snapshot: &'a Snapshot,
    mut request: Request,
    tenant: Option<&Tenant>,
    steps: &mut Vec<String>,
) -> Result<(&'a Arc<ServedPool>, Request), Refusal> {
    check_model(tenant, &request)?;
    let Some(public) = request.model.as_deref().and_then(|name| snapshot.public(name)) else {
        return Ok((snapshot.pool_for(request.model.as_deref())?, request));
    };
    let mut itinerary = Itinerary::new(public, conversation::key(&request));
    let percent = 100.0 * public.share(&itinerary.current);
    steps.push(format!(
        "`{}` leads to {}, as it does for {percent:.0}% of conversations.",
        public.name, itinerary.current
    ));
    if let Some((setback, (next, _))) = itinerary.obstacle(snapshot, &request).zip(itinerary.next(snapshot, &request)) {
        itinerary.move_to(next.clone(), setback);
        let cause = if setback == Setback::TooLong { "is too short for this prompt" } else { "has no worker" };
        steps.push(format!("That route {cause}, so the request goes to {}.", itinerary.current));
        request.rank = None;
    }
    if let Some((next, _)) = itinerary.next(snapshot, &request) {
        steps.push(format!("If it fails there before a token, it goes to {next}."));
    }
    if let Some((wait, (next, _))) = public.spill_after.zip(itinerary.spillways(snapshot, &request).first()) {
        steps.push(format!("If it is held there for {wait}, it goes to {next}."));
    }
    request.model = Some(itinerary.current.model.to_string());
    Ok((snapshot.pool(&itinerary.current.pool).expect("a valid config names its own pools"), request))
}

/// The request, for workers that know its model by this name. The body is edited as it is sent.
fn renamed(mut request: Arc<Request>, model: &str) -> Result<Arc<Request>, Refusal> {
    if Arc::get_mut(&mut request).is_none() {
        request = search::with_body(&request, request.body.text().clone())?.into();
    }
    Arc::get_mut(&mut request).expect("the only copy").model = Some(model.into());
    Ok(request)
}

/// Refuses a model that the tenant may not use, in the same words whether or not it exists.
fn check_model(tenant: Option<&Tenant>, request: &Request) -> Result<(), Refusal> {
    let Some(allowed) = tenant.and_then(|tenant| tenant.models.as_ref()) else { return Ok(()) };
    let mut named = Vec::from_iter(request.model.clone());
    // SGLang takes an adapter's name here too.
    if let Some(adapters) = request.body.get("lora_path") {
        adapters.for_each_item(|adapter| named.extend(adapter.as_str().map(String::from)));
    }
    match named.iter().find(|name| !allowed.contains(name)) {
        Some(name) => Err(not_allowed(format!("This key's tenant may not use the model `{}`.", excerpt(name)))),
        None => Ok(()),
    }
}

/// A request that names no model, or whose body is not read, may get any model of its pool.
pub(super) fn check_pool(tenant: Option<&Tenant>, served: &ServedPool) -> Result<(), Refusal> {
    let Some(allowed) = tenant.and_then(|tenant| tenant.models.as_ref()) else { return Ok(()) };
    if !served.models.is_empty() && served.models.keys().all(|name| allowed.contains(name)) {
        return Ok(());
    }
    Err(not_allowed("This key's tenant may use only some models, so its request must name one in a JSON body.".into()))
}

fn not_allowed(message: String) -> Refusal {
    Refusal::new(StatusCode::FORBIDDEN, "model_not_allowed", message)
}
