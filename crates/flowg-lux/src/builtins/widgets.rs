//! What `std/ui.lux` builds its widgets on.

use flowg_ir::{DType, State, Type};
use serde_json::Value;

use super::{Builtin, builtin};
use crate::array_ops::ArrayOps;
use crate::eval::Evaluator;
use crate::fault::{Fault, Result, fail};
use crate::value::Val;
use crate::window::{LEAST_RATE, Slot, Widget};

const MAX_WIDGETS: usize = 4096;
/// The words of the largest slot, and of the largest that lies in Control.
const MAX_WORDS: i64 = 1 << 25;
const CONTROL_WORDS: i64 = 64;

pub(super) const ALL: &[Builtin] = &[
    builtin("_ui_window(title, rate)", |e, x| {
        e.recorder.effects.window.title = Some(e.string(&x[0])?.to_string());
        e.recorder.effects.window.rate = match x[1].as_f64() {
            Some(rate) if rate == 0.0 || rate >= LEAST_RATE => Some(rate.min(f64::MAX)),
            _ if x[1].is_none() => None,
            _ => return Err(e.expected("a rate of 0, or of 0.001 or more", &x[1])),
        };
        Ok(Val::None)
    }),
    builtin("_ui_control(kind, label, options, first, is_event = false)", control),
    builtin("_ui_slot(kind, label, options, words, events = 0)", slot),
    builtin("_ui_view(kind, label, options, texts, arrays, draw)", view),
    builtin("_ui_group(kind, label, options, body)", |e, x| {
        let own = add(e, x)?;
        let outer = e.recorder.group.replace(own);
        let value = e.apply(&x[3], []);
        e.recorder.group = outer;
        value
    }),
    builtin("_ui_pixels(image)", |e, x| e.pixels(&x[0], DType::U8).map(Val::from)),
    builtin("_ui_utf8(text)", |e, x| Val::list(e.string(&x[0])?.bytes().map(|byte| Val::int(i32::from(byte))))),
];

/// A value that the compiler knows, for the page. A number that is not finite becomes null.
fn json(e: &Evaluator, value: &Val) -> Result<Value> {
    Ok(match value {
        Val::None => Value::Null,
        Val::Bool(flag) => (*flag).into(),
        Val::Int(_) => e.integer(value)?.into(),
        Val::Float(number) => (*number).into(),
        Val::Text(text) => text.to_string().into(),
        _ if let Some(items) = value.items() => items.iter().map(|item| json(e, item)).collect::<Result<_>>()?,
        _ if let Some(record) = value.as_record() => {
            let fields = record.names.iter().zip(&record.members);
            Value::Object(fields.map(|(name, field)| Ok((name.to_string(), json(e, field)?))).collect::<Result<_>>()?)
        }
        _ => return Err(e.expected("a number or a text that is known at compile time", value)),
    })
}

/// Lists a widget by the first three arguments, and gives its number.
fn add(e: &mut Evaluator, x: &[Val]) -> Result<usize> {
    let (kind, label, options) = (e.string(&x[0])?.to_string(), e.string(&x[1])?.to_string(), json(e, &x[2])?);
    if e.maps > 0 {
        fail!("a map cannot have a widget");
    }
    e.on_the_host(&format!("ui.{kind}"))?;
    let (parent, widgets) = (e.recorder.group, &mut e.recorder.effects.window.widgets);
    if widgets.len() == MAX_WIDGETS {
        fail!("a window has up to {MAX_WIDGETS} widgets");
    }
    let is_in_tabs = parent.is_some_and(|parent| widgets[parent].kind == "tabs");
    if is_in_tabs != (kind == "tab") && !["pointer", "keys"].contains(&&*kind) {
        fail!("`ui.tabs` holds only `ui.tab`, which stands nowhere else");
    }
    widgets.push(Widget { kind, label, parent, options, slot: None, texts: vec![], arrays: vec![] });
    Ok(widgets.len() - 1)
}

fn connect(e: &mut Evaluator, widget: usize, slot: Slot) -> Result<()> {
    let window = &mut e.recorder.effects.window;
    if window.slots.iter().any(|known| known.name == slot.name) {
        let Widget { kind, label, .. } = &window.widgets[widget];
        return Err(
            Fault::new(format!("there is already a `ui.{kind}` for {label:?}")).help("use the first one's value")
        );
    }
    window.widgets[widget].slot = Some(window.slots.len());
    window.slots.push(slot);
    Ok(())
}

/// A widget whose value is a control, which its label names.
fn control(e: &mut Evaluator, x: &[Val]) -> Result<Val> {
    let (widget, label, is_event) = (add(e, x)?, e.string(&x[1])?, e.flag(&x[4])?);
    if e.is_interactive {
        return e.on_device(&x[3]);
    }
    let (_, value) = e.read_control(&label, &x[3])?;
    let slot = Slot::of_control(&label, e.trace.dtype(value));
    connect(e, widget, Slot { events: if is_event { slot.words } else { 0 }, ..slot })?;
    Ok(value.into())
}

/// A widget whose value is a slot of words.
fn slot(e: &mut Evaluator, x: &[Val]) -> Result<Val> {
    let (widget, words, events) = (add(e, x)?, e.integer(&x[3])?, e.integer(&x[4])?);
    if !(1..=MAX_WORDS).contains(&words) || !(0..=words).contains(&events) {
        fail!("a widget holds up to {} MiB", MAX_WORDS >> 18);
    } else if e.is_interactive {
        return Ok(e.trace.literal(0, DType::I32).and_then(|zero| e.trace.broadcast(zero, &[words.into()]))?.into());
    }
    let region = if words <= CONTROL_WORDS { State::CONTROL } else { State::KEPT };
    let name = format!("{region}#{} {}", e.string(&x[0])?, e.string(&x[1])?);
    connect(e, widget, Slot { name: name.clone(), words: words as usize, events: events as usize, dtype: None })?;
    let ty = Type::new(DType::I32, [words]);
    Ok(e.trace.slot(&name, ty.clone(), ty).into())
}

/// A widget that shows texts and arrays. What `draw` prints and draws takes its place where there is no window.
fn view(e: &mut Evaluator, x: &[Val]) -> Result<Val> {
    let widget = add(e, x)?;
    let texts = e.members(&x[3])?.iter().map(|text| e.datum(text)).collect::<Result<_>>()?;
    let arrays = e.members(&x[4])?.iter().map(|x| e.array(x).map(|id| e.recorder.output(id))).collect::<Result<_>>()?;
    let own = &mut e.recorder.effects.window.widgets[widget];
    (own.texts, own.arrays) = (texts, arrays);
    let before = e.recorder.effects.effects.len();
    e.apply(&x[5], [])?;
    e.recorder.effects.effects[before..].iter_mut().for_each(|effect| effect.is_widget = true);
    Ok(Val::None)
}

impl Slot {
    pub(crate) fn of_control(name: &str, dtype: DType) -> Self {
        Self {
            name: format!("{}{name}", State::CONTROL),
            words: 1 + dtype.bytes().div_ceil(4),
            events: 0,
            dtype: Some(dtype),
        }
    }
}

impl Evaluator {
    /// Checks what only the whole program can tell, and gives a video's window the video's rate.
    pub(crate) fn finish_window(&mut self) -> Result<()> {
        let window = &mut self.recorder.effects.window;
        window.rate = window.rate.or(self.sources.frame_rate.map(|rate| rate.max(LEAST_RATE)));
        for Widget { kind, label, .. } in window.widgets.iter().filter(|x| ["pointer", "keys"].contains(&&*x.kind)) {
            let is_under = |other: &&Widget| ["image", "heat_map"].contains(&&*other.kind) && other.label == *label;
            if window.widgets.iter().filter(is_under).count() != 1 {
                fail!("`ui.{kind}` needs one `ui.image` or `ui.heat_map` with the label {label:?}");
            }
        }
        Ok(())
    }
}
