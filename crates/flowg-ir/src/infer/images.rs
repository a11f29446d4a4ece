//! The type rules of convolutions, pools and resizing.

use super::{Checked, accepts, length};
use crate::error::ensure;
use crate::{Conv, ConvTranspose, DType, Dim, Padding, Pool, PoolOp, Resize, Type, Window};

/// The lengths of a batch of images, whatever their layout.
struct Images<'a> {
    batch: &'a Dim,
    channels: &'a Dim,
    lengths: &'a [Dim],
    channels_last: bool,
}

impl<'a> Images<'a> {
    fn of(x: &'a Type, channels_last: bool) -> Checked<Self> {
        match (channels_last, x.shape()) {
            (true, [batch, lengths @ .., channels]) | (false, [batch, channels, lengths @ ..]) => {
                Ok(Self { batch, channels, lengths, channels_last })
            }
            _ => Err(format!("{x} has no channels")),
        }
    }

    fn ty(&self, dtype: DType) -> Type {
        let mut shape: Vec<_> = [self.batch].into_iter().chain(self.lengths).collect();
        shape.insert(if self.channels_last { shape.len() } else { 1 }, self.channels);
        Type::new(dtype, shape)
    }

    fn places(&self, window: &Window) -> Checked<Vec<Dim>> {
        let slides = window.slides(self.lengths).map_err(|fault| fault.to_string())?;
        Ok(slides.into_iter().map(|slide| slide.places).collect())
    }
}

/// The filters of a convolution's weights, and the channels that they read in all groups together.
fn filters_and_channels(operands: &[&Type], conv: &Conv) -> Checked<[Dim; 2]> {
    let ([x, weights] | [x, weights, _]) = *operands else {
        return Err("it takes an image, weights and a bias".into());
    };
    ensure!(operands.iter().all(|other| other.dtype() == x.dtype()), "its operands {operands:?} differ in type");
    accepts(x.dtype() != DType::Bool, x)?;
    let (kernel, rank) = (&conv.window.kernel, conv.window.kernel.len() + 2);
    ensure!(x.rank() == rank && weights.rank() == rank, "a window of {kernel:?} does not suit {x} and {weights}");
    let shape: Vec<_> = conv.layout.inverse_order(rank).into_iter().map(|axis| &weights.shape()[axis]).collect();
    let agrees = shape[2..].iter().zip(kernel).all(|(dim, &length)| dim.as_const() == Some(length.into()));
    ensure!(agrees, "the weights {weights}, laid out as {}, have no kernel of {kernel:?}", conv.layout);
    let (filters, groups) = (shape[0], i64::from(conv.groups));
    let divides = groups > 0 && filters.floor_div(&groups.into()) * groups == *filters;
    ensure!(divides, "{filters} filters do not fall into {groups} groups");
    Ok([filters.clone(), shape[1] * groups])
}

/// The result of a convolution from `taken` channels to `given` ones.
fn convolved(operands: &[&Type], images: Images<'_>, [taken, given]: [&Dim; 2], lengths: &[Dim]) -> Checked<Type> {
    ensure!(images.channels == taken, "input has {} channels, weights expect {taken}", images.channels);
    if let Some(bias) = operands.get(2) {
        ensure!(bias.shape() == [given.clone()], "the bias must have {given} elements, and is {bias}");
    }
    Ok(Images { channels: given, lengths, ..images }.ty(operands[0].dtype()))
}

pub(super) fn conv(operands: &[&Type], conv: &Conv) -> Checked<Type> {
    let [filters, channels] = filters_and_channels(operands, conv)?;
    let images = Images::of(operands[0], conv.channels_last)?;
    let places = images.places(&conv.window)?;
    convolved(operands, images, [&channels, &filters], &places)
}

pub(super) fn conv_transpose(operands: &[&Type], attributes: &ConvTranspose) -> Checked<Type> {
    let ConvTranspose { conv, starts, lengths } = attributes;
    let [filters, channels] = filters_and_channels(operands, conv)?;
    let (window, rank) = (&conv.window, conv.window.stated().map_err(|fault| fault.to_string())?.len());
    ensure!(window.pads.is_empty() && window.padding == Padding::Explicit && !window.ceil, "its window has padding");
    ensure!(lengths.len() == rank && [0, rank].contains(&starts.len()), "it needs {rank} starts and lengths");
    convolved(operands, Images::of(operands[0], conv.channels_last)?, [&filters, &channels], lengths)
}

pub(super) fn pool([x]: [&Type; 1], pool: &Pool) -> Checked<Type> {
    let is_defined = match pool.op {
        PoolOp::Max => true,
        PoolOp::Sum | PoolOp::Average => x.dtype() != DType::Bool,
    };
    accepts(is_defined, x)?;
    let images = Images::of(x, pool.channels_last)?;
    Ok(Images { lengths: &images.places(&pool.window)?, ..images }.ty(x.dtype()))
}

pub(super) fn resize([x]: [&Type; 1], resize: &Resize) -> Checked<Type> {
    let (count, mut shape) = (resize.axes.len(), x.shape().to_vec());
    let lists_agree = [0, count].contains(&resize.scales.len()) && [0, 2 * count].contains(&resize.region.len());
    ensure!(resize.lengths.len() == count && lists_agree, "its lengths, scales and region do not suit {count} axes");
    for (index, &axis) in resize.axes.iter().enumerate() {
        ensure!(!resize.axes[..index].contains(&axis), "axis {axis} is named twice");
        resize.change(index, length(x, axis as usize)?)?;
        shape[axis as usize] = resize.lengths[index].clone();
    }
    Ok(Type::new(x.dtype(), shape))
}
