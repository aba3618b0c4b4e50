//! More or fewer workers of one role, in the proportions that they have now.

use std::collections::BTreeSet;

use super::model::WorkerModel;
use crate::config::Role;

/// Workers are of one kind only if their speeds are within this factor.
const SAME_SPEED: f64 = 1.3;

/// A pool's workers of one role.
pub struct Tier {
    pub role: Role,
    kinds: Vec<Vec<WorkerModel>>,
}

impl Tier {
    /// One for each role that some worker has. Decode comes before prefill, whose first tokens depend on it.
    pub fn all(workers: &[WorkerModel]) -> Vec<Self> {
        let roles = [Role::Regular, Role::Decode, Role::Prefill];
        roles.into_iter().map(|role| Self::new(role, workers)).filter(|tier| tier.present() > 0).collect()
    }

    fn new(role: Role, workers: &[WorkerModel]) -> Self {
        let mut kinds = Vec::<Vec<WorkerModel>>::new();
        for worker in workers.iter().filter(|worker| worker.role() == role) {
            match kinds.iter_mut().find(|kind| is_alike(&kind[0], worker)) {
                Some(kind) => kind.push(worker.clone()),
                None => kinds.push(vec![worker.clone()]),
            }
        }
        Self { role, kinds }
    }

    pub fn present(&self) -> usize {
        self.kinds.iter().map(Vec::len).sum()
    }

    pub fn is_mixed(&self) -> bool {
        self.kinds.len() > 1
    }

    /// The fewest workers that still serve every model.
    pub fn least(&self) -> usize {
        let mut lacking = BTreeSet::from_iter(self.kinds.iter().flat_map(|kind| &kind[0].models));
        let completes = |(kind, _): (usize, usize)| {
            lacking.retain(|model| !self.kinds[kind][0].models.contains(model));
            lacking.is_empty()
        };
        1 + self.order().position(completes).expect("the order has no end")
    }

    pub fn workers(&self, count: usize) -> impl Iterator<Item = WorkerModel> {
        self.order().take(count).map(|(kind, number)| {
            let members = &self.kinds[kind];
            let mut worker = members[number % members.len()].clone();
            if number >= members.len() {
                worker.config.url = format!("http://{}-{kind}-{number}", self.role.name()).parse().expect("a URL");
            }
            worker
        })
    }

    /// How many of `count` workers are of each kind, with words for the kind, such as `with gpu=h100`.
    pub fn breakdown(&self, count: usize) -> Vec<(usize, String)> {
        let describe = |(index, kind): (usize, &Vec<WorkerModel>)| {
            let labels = kind[0].labels();
            let is_telling =
                !labels.is_empty() && self.kinds.iter().filter(|other| other[0].labels() == labels).count() == 1;
            let words = if is_telling { format!("with {labels}") } else { format!("like {}", kind[0].config.url) };
            (self.order().take(count).filter(|(kind, _)| *kind == index).count(), words)
        };
        self.kinds.iter().enumerate().map(describe).filter(|(count, _)| *count > 0).collect()
    }

    /// The kind of each next worker, and its number within that kind. Sainte-Laguë's method of sharing out seats keeps
    /// every count as near to the proportions as it can be.
    fn order(&self) -> impl Iterator<Item = (usize, usize)> {
        let mut taken = vec![0; self.kinds.len()];
        std::iter::from_fn(move || {
            let due = |kind: &usize| (2 * taken[*kind] + 1) as f64 / self.kinds[*kind].len() as f64;
            let kind = (0..taken.len()).min_by(|a, b| due(a).total_cmp(&due(b)))?;
            taken[kind] += 1;
            Some((kind, taken[kind] - 1))
        })
    }
}

fn is_alike(a: &WorkerModel, b: &WorkerModel) -> bool {
    let ratio = a.profile.chat_time() / b.profile.chat_time();
    a.config.labels == b.config.labels
        && a.ranks() == b.ranks()
        && a.models == b.models
        && (1.0 / SAME_SPEED..SAME_SPEED).contains(&ratio)
}
