//! The composites that ONNX has an operator for, in the cases where ONNX Runtime's CPU kernels take it.

use flowg_ir::trace::window::Slide;
use flowg_ir::{
    Conv, ConvTranspose, Coordinates, DType, Dim, Interpolation, Op, Padding, Pool, PoolOp, Resize, Type, Window,
};
use onnx_protobuf::AttributeProto;

use super::proto::{float, int, ints, text};

/// An operator's name and attributes.
pub(super) type Operator = (&'static str, Vec<AttributeProto>);

/// The operator for a composite of these operands, if there is one. Images are taken to become channels-first.
pub(super) fn operator(op: &Op, operands: &[&Type]) -> Option<Operator> {
    if operands.iter().any(|x| x.dtype() != DType::F32 || x.elements().as_const() == Some(0)) {
        return None;
    }
    let x = *operands.first()?;
    match op {
        Op::Conv(conv) => {
            Some(("Conv", [grouped(conv)?, padding(&conv.window, spatial(x, conv.channels_last))?].concat()))
        }
        Op::ConvTranspose(attributes) => transposed(attributes, x),
        Op::Pool(pool) => pooled(pool, x),
        Op::Resize(resize) => resized(resize, x),
        Op::LayerNorm(norm) => Some(("LayerNormalization", vec![float("epsilon", norm.epsilon.get())])),
        // GroupNormalization is a function whose variance, a difference of two means, loses digits.
        Op::GroupNorm(norm) if norm.groups == 0 && operands.len() == 3 && x.rank() > 2 => {
            Some(("InstanceNormalization", vec![float("epsilon", norm.epsilon.get())]))
        }
        _ => None,
    }
}

fn spatial(x: &Type, channels_last: bool) -> &[Dim] {
    if channels_last { &x.shape()[1..x.rank() - 1] } else { &x.shape()[2..] }
}

fn sliding(window: &Window) -> Option<Vec<AttributeProto>> {
    let slides = window.stated().ok()?;
    let each = |name, part: fn(&Slide) -> i64| ints(name, slides.iter().map(|slide| part(slide) as usize));
    Some(vec![each("kernel_shape", |s| s.kernel), each("strides", |s| s.stride), each("dilations", |s| s.dilation)])
}

fn grouped(conv: &Conv) -> Option<Vec<AttributeProto>> {
    Some([sliding(&conv.window)?, vec![int("group", conv.groups.into())]].concat())
}

fn numbers<'a>(dims: impl IntoIterator<Item = &'a Dim>) -> Option<Vec<usize>> {
    dims.into_iter().map(|dim| usize::try_from(dim.as_const()?).ok()).collect()
}

fn padding(window: &Window, lengths: &[Dim]) -> Option<Vec<AttributeProto>> {
    let slides = window.slides(lengths).ok().filter(|slides| slides.iter().all(|slide| slide.overhang == 0))?;
    if let Some(pads) = numbers(slides.iter().map(|slide| &slide.before).chain(slides.iter().map(|slide| &slide.after)))
    {
        return Some(vec![ints("pads", pads)]);
    }
    let mode = if window.padding == Padding::SameUpper { "SAME_UPPER" } else { "SAME_LOWER" };
    slides.iter().all(|slide| slide.dilation == 1 && slide.kernel >= slide.stride).then(|| vec![text("auto_pad", mode)])
}

fn transposed(ConvTranspose { conv, starts, lengths, .. }: &ConvTranspose, x: &Type) -> Option<Operator> {
    let (mut fronts, mut backs, mut extra) = (Vec::new(), Vec::new(), Vec::new());
    for (axis, (slide, places)) in conv.window.stated().ok()?.iter().zip(spatial(x, conv.channels_last)).enumerate() {
        let start = starts.get(axis).cloned().unwrap_or_default();
        let rest = ((places - 1) * slide.stride + slide.reach() - &start - &lengths[axis]).as_const()?;
        fronts.push(usize::try_from(start.as_const()?).ok()?);
        backs.push(rest.max(0) as usize);
        extra.push((-rest < slide.stride).then_some((-rest).max(0) as usize)?);
    }
    let cropping = vec![ints("pads", [fronts, backs].concat()), ints("output_padding", extra)];
    Some(("ConvTranspose", [grouped(conv)?, cropping].concat()))
}

fn pooled(pool: &Pool, x: &Type) -> Option<Operator> {
    let lengths = spatial(x, pool.channels_last);
    let meets_the_image = |slide: &Slide| {
        slide.dilation == 1 && [&slide.before, &slide.after].iter().all(|pad| pad.as_const() < Some(slide.kernel))
    };
    if lengths.len() > 3 || !pool.window.stated().ok()?.iter().all(meets_the_image) {
        return None;
    }
    let window = [sliding(&pool.window)?, padding(&pool.window, lengths)?].concat();
    match pool.op {
        PoolOp::Max => Some(("MaxPool", window)),
        PoolOp::Average => {
            Some(("AveragePool", [window, vec![int("count_include_pad", pool.counts_padding.into())]].concat()))
        }
        _ => None,
    }
}

/// The node is given sizes, so each scale must be the one that follows from them.
fn resized(resize: &Resize, x: &Type) -> Option<Operator> {
    use Coordinates::*;
    let olds = || resize.axes.iter().map(|&axis| &x.shape()[axis as usize]).enumerate();
    let repeats = olds().all(|(index, old)| resize.whole_scale(index, old).is_some_and(|times| resize.repeats(times)));
    let follows = |(index, old): (usize, &Dim)| {
        let lengths = old.as_const().zip(resize.lengths[index].as_const());
        lengths.is_some_and(|(old, new)| {
            new > 0 && resize.scale(index).is_none_or(|scale| old as f64 * scale == new as f64)
        })
    };
    let is_planar =
        x.rank() == 4 && [1..=2, 2..=3].iter().any(|plane| resize.axes.iter().all(|axis| plane.contains(axis)));
    let mapping = |name: &str| text("coordinate_transformation_mode", name);
    let attributes = match (resize.interpolation, resize.coordinates) {
        _ if repeats => vec![mapping(Asymmetric.name()), text("nearest_mode", "floor")],
        (Interpolation::Linear, coordinates @ (HalfPixel | PytorchHalfPixel | AlignCorners | Asymmetric))
            if is_planar && !resize.antialias && olds().all(follows) =>
        {
            vec![mapping(coordinates.name()), text("mode", "linear")]
        }
        _ => return None,
    };
    Some(("Resize", attributes))
}
