//! Vectors with a value for each target, so that a script takes as many steps for 1,000 targets as for 4.

use std::collections::HashSet;
use std::sync::Arc;

use rhai::{Array, Dynamic, INT, Module};

use super::signature::{Fallible, function, or_unit};
use super::types::{Chosen, Column, Mask, Texts, Vector, member};

const EACH: &str = "For each target.";

impl<T: Copy> Vector<T> {
    fn map<U>(&self, operation: impl Fn(T) -> U) -> Vector<U> {
        Vector { values: self.values.iter().map(|value| operation(*value)).collect(), members: self.members.clone() }
    }

    fn zip<U>(&self, other: &Self, operation: impl Fn(T, T) -> U) -> Vector<U> {
        let members = if Arc::ptr_eq(&self.members, &other.members) {
            self.members.clone()
        } else {
            self.members.iter().copied().filter(|position| other.members.binary_search(position).is_ok()).collect()
        };
        Vector { values: self.values.iter().zip(&*other.values).map(|(a, b)| operation(*a, *b)).collect(), members }
    }

    fn iter(&self) -> impl Iterator<Item = T> {
        self.members.iter().map(|position| self.values[*position as usize])
    }
}

impl Mask {
    /// A number or a column, as a column.
    fn spread(&self, value: Dynamic) -> Fallible<Column> {
        match value.as_float().or_else(|_| value.as_int().map(|int| int as f64)) {
            Ok(number) => Ok(self.map(|_| number)),
            Err(_) => value.try_cast().ok_or_else(|| "expected a number or a column".into()),
        }
    }
}

impl Texts {
    fn mask(&self, test: impl Fn(Option<&str>) -> bool) -> Mask {
        let values = self.0.context.targets.iter().map(|target| test(self.1.of(target))).collect();
        Mask { values, members: self.0.members.clone() }
    }
}

pub fn register(api: &mut Module) {
    api.set_custom_type::<Column>("Column").set_custom_type::<Mask>("Mask").set_custom_type::<Texts>("Texts");
    binary(api, "+", "Column", |a, b| a + b);
    binary(api, "-", "Column", |a, b| a - b);
    binary(api, "*", "Column", |a, b| a * b);
    binary(api, "/", "Column", |a, b| a / b);
    binary(api, "%", "Column", |a, b| a % b);
    binary(api, "**", "Column", f64::powf);
    binary(api, "min", "Column", f64::min);
    binary(api, "max", "Column", f64::max);
    binary(api, "<", "Mask", |a, b| a < b);
    binary(api, "<=", "Mask", |a, b| a <= b);
    binary(api, ">", "Mask", |a, b| a > b);
    binary(api, ">=", "Mask", |a, b| a >= b);
    binary(api, "==", "Mask", |a, b| a == b);
    binary(api, "!=", "Mask", |a, b| a != b);
    function("-(column: Column) -> Column", EACH).set_into_module(api, |a: &mut Column| a.map(|a| -a));
    function("abs(column: Column) -> Column", EACH).set_into_module(api, |a: &mut Column| a.map(f64::abs));
    register_summaries(api);
    register_masks(api);
}

/// Registers an operation between two columns, and between a column and either kind of number in either order.
fn binary<U: Clone + Send + Sync + 'static>(
    api: &mut Module,
    name: &str,
    result: &str,
    operation: impl Fn(f64, f64) -> U + Copy + Send + Sync + 'static,
) {
    let between = |a, b| function(&format!("{name}(a: {a}, b: {b}) -> {result}"), EACH);
    between("Column", "Column").set_into_module(api, move |a: &mut Column, b: Column| a.zip(&b, operation));
    between("Column", "float").set_into_module(api, move |a: &mut Column, b: f64| a.map(|a| operation(a, b)));
    between("Column", "int").set_into_module(api, move |a: &mut Column, b: INT| a.map(|a| operation(a, b as f64)));
    between("float", "Column").set_into_module(api, move |a: f64, b: Column| b.map(|b| operation(a, b)));
    between("int", "Column").set_into_module(api, move |a: INT, b: Column| b.map(|b| operation(a as f64, b)));
}

/// These take their columns by value. Rhai would try to write one that is borrowed back to the property that it came from,
/// and format an error on finding that it cannot.
fn register_summaries(api: &mut Module) {
    function("min(column: Column) -> float", "The lowest value.")
        .set_into_module(api, |column: Column| column.iter().fold(f64::INFINITY, f64::min));
    function("max(column: Column) -> float", "The highest value.")
        .set_into_module(api, |column: Column| column.iter().fold(f64::NEG_INFINITY, f64::max));
    function("sum(column: Column) -> float", "The sum of the values.")
        .set_into_module(api, |column: Column| column.iter().sum::<f64>());
    function("mean(column: Column) -> float", "The mean of the values.")
        .set_into_module(api, |column: Column| column.iter().sum::<f64>() / column.members.len() as f64);
    function("index$get$(column: Column, target: Target) -> float", "One target's value.")
        .set_into_module(api, |column: &mut Column, chosen: Chosen| column.values[chosen.position as usize]);
    function("index$get$(column: Column, index: int) -> float", "One target's value.").set_into_module(
        api,
        |column: &mut Column, index: INT| -> Fallible<f64> {
            Ok(column.values[member(&column.members, index)? as usize])
        },
    );
    function("index$get$(texts: Texts, index: int) -> ?", "One target's value.").set_into_module(
        api,
        |Texts(targets, text): &mut Texts, index: INT| -> Fallible<Dynamic> {
            Ok(or_unit(text.of(&targets.context.targets[member(&targets.members, index)? as usize])))
        },
    );
}

fn register_masks(api: &mut Module) {
    function("&(a: Mask, b: Mask) -> Mask", EACH).set_into_module(api, |a: &mut Mask, b: Mask| a.zip(&b, |a, b| a & b));
    function("|(a: Mask, b: Mask) -> Mask", EACH).set_into_module(api, |a: &mut Mask, b: Mask| a.zip(&b, |a, b| a | b));
    function("!(mask: Mask) -> Mask", EACH).set_into_module(api, |mask: &mut Mask| mask.map(|value| !value));
    function("any(mask: Mask) -> bool", "Whether it holds for some target.")
        .set_into_module(api, |mask: Mask| mask.iter().any(|value| value));
    function("all(mask: Mask) -> bool", "Whether it holds for every target.")
        .set_into_module(api, |mask: Mask| mask.iter().all(|value| value));
    function("count(mask: Mask) -> int", "For how many targets it holds.")
        .set_into_module(api, |mask: Mask| mask.iter().filter(|value| *value).count() as INT);
    function(
        "choose(mask: Mask, yes: ?, no: ?) -> Column",
        "`yes` where it holds and `no` elsewhere: numbers or columns.",
    )
    .set_into_module(api, |mask: &mut Mask, yes: Dynamic, no: Dynamic| -> Fallible<Column> {
        let (yes, no) = (mask.spread(yes)?.values, mask.spread(no)?.values);
        let values = (0..).zip(&*mask.values).map(|(at, holds)| if *holds { yes[at] } else { no[at] }).collect();
        Ok(Column { values, members: mask.members.clone() })
    });
    let weigh =
        |mask: &Mask, weight| -> Fallible<Column> { Ok(mask.map(f64::from).zip(&mask.spread(weight)?, |a, b| a * b)) };
    let doc = "The number or column where the mask holds, and 0 elsewhere.";
    function("*(mask: Mask, weight: ?) -> Column", doc)
        .set_into_module(api, move |mask: &mut Mask, weight: Dynamic| weigh(mask, weight));
    function("*(weight: ?, mask: Mask) -> Column", doc)
        .set_into_module(api, move |weight: Dynamic, mask: Mask| weigh(&mask, weight));
    function("contains(list: Array, texts: Texts) -> Mask", "`texts in list`, for each target.").set_into_module(
        api,
        |list: &mut Array, texts: Texts| {
            let list: HashSet<_> = list.iter().filter_map(|item| item.clone().into_string().ok()).collect();
            texts.mask(|value| value.is_some_and(|value| list.contains(value)))
        },
    );
    function("is_in(texts: Texts, others: Texts) -> Mask", "Whether each value is among those of other targets.")
        .set_into_module(api, |texts: &mut Texts, Texts(others, text): Texts| {
            let values = others.members.iter().map(|position| text.of(&others.context.targets[*position as usize]));
            let values: HashSet<_> = values.collect();
            texts.mask(|value| values.contains(&value))
        });

    // Rhai would answer a comparison of unlike types with a single `false`, so `()` gets its own.
    for (operator, equal) in [("==", true), ("!=", false)] {
        let between = |a, b| function(&format!("{operator}(a: {a}, b: {b}) -> Mask"), EACH);
        between("Texts", "string")
            .set_into_module(api, move |a: &mut Texts, b: &str| a.mask(|a| (a == Some(b)) == equal));
        between("string", "Texts").set_into_module(api, move |a: &str, b: Texts| b.mask(|b| (b == Some(a)) == equal));
        between("Texts", "()").set_into_module(api, move |a: &mut Texts, (): ()| a.mask(|a| a.is_none() == equal));
        between("()", "Texts").set_into_module(api, move |(): (), b: Texts| b.mask(|b| b.is_none() == equal));
        between("()", "Column").set_into_module(api, move |(): (), b: Column| b.map(|_| !equal));
        between("Column", "()").set_into_module(api, move |a: &mut Column, (): ()| a.map(|_| !equal));
    }
}
