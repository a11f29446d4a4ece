//! Jinja2's filters that order or fold a collection, with Python's order of arguments.

use minijinja::{Environment, Error, State, Value};

use super::filters::{Given, is_dictionary, plain};
use super::python::{self, arguments, arguments_or_none, is_set};
use super::{invalid, operators, pairs};

/// What an `attribute` such as `function.name` or `0` finds in `item`.
fn follow(item: &Value, attribute: &Option<Value>) -> Result<Value, Error> {
    let key = |part: &str| part.parse::<usize>().map_or_else(|_| part.into(), Value::from);
    match attribute {
        None => Ok(item.clone()),
        Some(path) if let Some(path) = path.as_str() => {
            path.split('.').try_fold(item.clone(), |item, part| item.get_item(&key(part)))
        }
        Some(index) => item.get_item(index),
    }
}

fn folded(key: Value, is_case_sensitive: bool) -> Value {
    key.as_str().filter(|_| !is_case_sensitive).map_or_else(|| key.clone(), |text| text.to_lowercase().into())
}

/// Items that tie keep their order, also in reverse.
fn sorted<K: Ord>(mut keyed: Vec<(K, Value)>, is_reversed: bool) -> Vec<Value> {
    keyed.sort_by(|(a, _), (b, _)| if is_reversed { b.cmp(a) } else { a.cmp(b) });
    keyed.into_iter().map(|(_, item)| item).collect()
}

fn sort(value: &Value, given: Given) -> Result<Vec<Value>, Error> {
    let [reverse, cased, attribute] = arguments(&plain(given), ["reverse", "case_sensitive", "attribute"])?;
    let attributes = match attribute.as_ref().and_then(Value::as_str) {
        Some(list) => list.split(',').map(|path| Some(path.into())).collect(),
        None => vec![attribute],
    };
    let keyed = |item: Value| {
        let keys = attributes.iter().map(|attribute| Ok(folded(follow(&item, attribute)?, is_set(&cased))));
        Ok((keys.collect::<Result<Vec<_>, Error>>()?, item))
    };
    Ok(sorted(value.try_iter()?.map(keyed).collect::<Result<_, Error>>()?, is_set(&reverse)))
}

fn dictsort(value: &Value, given: Given) -> Result<Vec<Value>, Error> {
    let [cased, by, reverse] = arguments(&plain(given), ["case_sensitive", "by", "reverse"])?;
    let is_by_value = match python::text(&by)? {
        _ if !is_dictionary(value) => return Err(invalid("only a dictionary has items to sort")),
        None | Some("key") => false,
        Some("value") => true,
        Some(_) => return Err(invalid("a dictionary is sorted by \"key\" or by \"value\"")),
    };
    let keyed = |(key, item): (Value, Value)| {
        (folded(if is_by_value { &item } else { &key }.clone(), is_set(&cased)), Value::from((key, item)))
    };
    Ok(sorted(pairs(value).map(keyed).collect(), is_set(&reverse)))
}

/// The first of the least items, or of the greatest.
fn extreme(value: &Value, given: Given, is_greatest: bool) -> Result<Value, Error> {
    let [cased, attribute] = arguments(&plain(given), ["case_sensitive", "attribute"])?;
    let keyed = |item: Value| Ok((folded(follow(&item, &attribute)?, is_set(&cased)), item));
    let items = sorted(value.try_iter()?.map(keyed).collect::<Result<_, Error>>()?, is_greatest);
    Ok(items.into_iter().next().unwrap_or_default())
}

fn sum(state: &State, value: &Value, given: Given) -> Result<Value, Error> {
    let [attribute, start] = arguments_or_none(&plain(given), ["attribute", "start"])?;
    let attribute = attribute.filter(|attribute| !attribute.is_none());
    let add = |sum: Value, item: Value| operators::add(state, &sum, &follow(&item, &attribute)?);
    value.try_iter()?.try_fold(start.unwrap_or(0.into()), add)
}

fn join(state: &State, value: &Value, given: Given) -> Result<String, Error> {
    let [separator, attribute] = arguments_or_none(&plain(given), ["d", "attribute"])?;
    let (separator, attribute) = (separator.unwrap_or_default(), attribute.filter(|attribute| !attribute.is_none()));
    let (separator, mut joined) = (python::str(&separator)?, String::new());
    for (index, item) in value.try_iter()?.enumerate() {
        let item = follow(&item, &attribute)?;
        let parts = [if index > 0 { &separator } else { "" }, &python::str(&item)?];
        python::charge(state, parts[0].len() + parts[1].len() + 16)?;
        joined.extend(parts);
    }
    Ok(joined)
}

pub(super) fn add_to(jinja: &mut Environment<'static>) {
    jinja.add_filter("sort", sort);
    jinja.add_filter("dictsort", dictsort);
    jinja.add_filter("min", |value: &Value, given: Given| extreme(value, given, false));
    jinja.add_filter("max", |value: &Value, given: Given| extreme(value, given, true));
    jinja.add_filter("sum", sum);
    jinja.add_filter("join", join);
}
