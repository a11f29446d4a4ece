//! Maps from row-major positions to other positions that are sums of strides: all that views do.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Axis {
    pub(crate) len: usize,
    pub(crate) stride: isize,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Affine {
    pub(crate) offset: isize,
    /// Innermost first. There is at least one, and neighbours that could be one axis are.
    axes: Vec<Axis>,
}

/// The strides of a row-major shape.
pub(crate) fn strides(shape: &[usize]) -> Vec<isize> {
    (0..shape.len()).map(|axis| shape[axis + 1..].iter().product::<usize>() as isize).collect()
}

impl Affine {
    pub(crate) fn new(offset: isize, shape: &[usize], strides: &[isize]) -> Self {
        Self::of_axes(offset, shape.iter().zip(strides).rev().map(|(&len, &stride)| Axis { len, stride }))
    }

    pub(crate) fn identity(len: usize) -> Self {
        Self::new(0, &[len], &[1])
    }

    fn of_axes(offset: isize, all: impl IntoIterator<Item = Axis>) -> Self {
        let mut axes = Vec::<Axis>::new();
        for axis in all.into_iter().filter(|axis| axis.len != 1) {
            match axes.last_mut() {
                Some(inner) if inner.stride * inner.len as isize == axis.stride => inner.len *= axis.len,
                _ => axes.push(axis),
            }
        }
        if axes.is_empty() || axes.iter().any(|axis| axis.len == 0) {
            axes = vec![Axis { len: usize::from(axes.is_empty()), stride: 1 }];
        }
        Self { offset, axes }
    }

    pub(crate) fn len(&self) -> usize {
        self.axes.iter().map(|axis| axis.len).product()
    }

    pub(crate) fn inner(&self) -> Axis {
        self.axes[0]
    }

    /// Whether every position maps to the same one.
    pub(crate) fn is_uniform(&self) -> bool {
        matches!(self.axes[..], [Axis { stride: 0, .. } | Axis { len: 1, .. }])
    }

    /// Whether no position maps to one before the first's.
    pub(crate) fn is_forward(&self) -> bool {
        self.axes.iter().all(|axis| axis.stride >= 0)
    }

    #[inline]
    pub(crate) fn at(&self, position: usize) -> isize {
        self.offset + distance(&self.axes, position)
    }

    /// A position's image, and how many positions from it on lie along the inner axis.
    #[inline(always)]
    pub(crate) fn locate(&self, position: usize) -> (usize, usize) {
        let (inner, outer) = (self.axes[0], &self.axes[1..]);
        let (row, within) = if outer.is_empty() {
            (0, position)
        } else {
            (distance(outer, position / inner.len), position % inner.len)
        };
        ((self.offset + row + within as isize * inner.stride) as usize, inner.len - within)
    }

    /// Cuts `len` positions from `start` on into pieces along the inner axis, and gives the image of each one's first.
    #[inline(always)]
    pub(crate) fn pieces(&self, start: usize, mut len: usize, mut visit: impl FnMut(usize, usize)) {
        let (inner, outer) = (self.axes[0], &self.axes[1..]);
        let Some(second) = outer.first() else {
            return visit((self.offset + start as isize * inner.stride) as usize, len);
        };
        let (mut row, mut within) = (start / inner.len, start % inner.len);
        while len > 0 {
            let mut first = self.offset + distance(outer, row);
            let rows = if within + len <= inner.len || outer.len() == 1 { len } else { second.len - row % second.len };
            for _ in 0..rows {
                let taken = len.min(inner.len - within);
                visit((first + within as isize * inner.stride) as usize, taken);
                (len, within, first) = (len - taken, 0, first + second.stride);
                if len == 0 {
                    return;
                }
            }
            row += rows;
        }
    }

    /// The maps of the row and of the column, if rows of `columns` positions all have the same pattern.
    pub(crate) fn split(&self, columns: usize) -> Option<(Self, Self)> {
        let (mut rest, mut inner, mut outer) = (columns, vec![], vec![]);
        for &Axis { len, stride } in &self.axes {
            let taken = len.min(rest);
            if taken == 0 || !len.is_multiple_of(taken) || !rest.is_multiple_of(taken) {
                return None;
            }
            inner.push(Axis { len: taken, stride });
            outer.push(Axis { len: len / taken, stride: stride * taken as isize });
            rest /= taken;
        }
        Some((Self::of_axes(self.offset, outer), Self::of_axes(0, inner)))
    }

    /// The map that applies `first` and then this, if that is affine: no step of `first` may carry between these axes.
    pub(crate) fn after(&self, first: &Self) -> Option<Self> {
        if self.len() == 0 || first.len() == 0 {
            return (first.len() == 0).then(|| first.clone());
        }
        let mut units = vec![1];
        self.axes.iter().for_each(|axis| units.push(units[units.len() - 1] * axis.len));
        // The least and the greatest index that is reached along each axis.
        let start = |(axis, unit): (&Axis, &usize)| [(first.offset as usize / unit % axis.len) as isize; 2];
        let mut reach: Vec<_> = self.axes.iter().zip(&units).map(start).collect();
        let mut axes = Vec::new();
        for &(mut rest) in &first.axes {
            while rest.len > 1 {
                let along = units[1..self.axes.len()].partition_point(|&unit| unit <= rest.stride.unsigned_abs());
                let (axis, step) = (self.axes[along], rest.stride / units[along] as isize);
                let fits = (rest.len - 1) * step.unsigned_abs() < axis.len;
                let len = if fits { rest.len } else { axis.len / step.unsigned_abs() };
                if step * units[along] as isize != rest.stride || len < 2 || !rest.len.is_multiple_of(len) {
                    return None;
                }
                reach[along][usize::from(step > 0)] += step * (len - 1) as isize;
                axes.push(Axis { len, stride: step * axis.stride });
                rest = Axis { len: rest.len / len, stride: rest.stride * len as isize };
            }
        }
        let inside = self.axes.iter().zip(reach).all(|(axis, [low, high])| low >= 0 && high < axis.len as isize);
        inside.then(|| Self::of_axes(self.at(first.offset as usize), axes))
    }
}

#[inline(always)]
fn distance(axes: &[Axis], mut position: usize) -> isize {
    let (outermost, inner) = axes.split_last().expect("there is an axis");
    let mut sum = 0;
    for axis in inner {
        sum += (position % axis.len) as isize * axis.stride;
        position /= axis.len;
    }
    sum + position as isize * outermost.stride
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A map into `0..size`.
    fn random(rng: &mut fastrand::Rng, size: usize) -> Affine {
        loop {
            let axes = (0..rng.usize(1..4)).map(|_| Axis { len: rng.usize(1..7), stride: rng.isize(-6..13) });
            let axes: Vec<_> = axes.collect();
            let map = Affine::of_axes(rng.usize(..size) as isize, axes);
            if (0..map.len()).all(|i| (0..size as isize).contains(&map.at(i))) {
                return map;
            }
        }
    }

    #[test]
    fn composing_splitting_and_cutting_agree_with_single_positions() {
        let (mut rng, mut composed) = (fastrand::Rng::with_seed(1), 0);
        for _ in 0..20_000 {
            let second = random(&mut rng, 200);
            let first = random(&mut rng, second.len());
            if let Some(both) = second.after(&first) {
                composed += 1;
                assert_eq!(both.len(), first.len());
                assert!(
                    (0..first.len()).all(|i| both.at(i) == second.at(first.at(i) as usize)),
                    "{first:?} {second:?}"
                );
            }
            let columns = rng.usize(1..9);
            if let Some((rows, within)) = second.split(columns).filter(|_| second.len().is_multiple_of(columns)) {
                assert!((0..second.len()).all(|i| second.at(i) == rows.at(i / columns) + within.at(i % columns)));
            }
            let (start, mut seen) = (rng.usize(..second.len()), vec![]);
            let len = rng.usize(1..=second.len() - start);
            second.pieces(start, len, |at, len| {
                seen.extend((0..len as isize).map(|i| at as isize + i * second.inner().stride))
            });
            assert_eq!(seen, (start..start + len).map(|i| second.at(i)).collect::<Vec<_>>());
        }
        assert!(composed > 5000);
    }
}
