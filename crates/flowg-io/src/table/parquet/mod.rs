//! Tables as Parquet. A column's [style](super::Style) keeps what its type says beyond its values.

mod arrow;
mod categories;
mod decimal;
mod read;
mod write;

use parquet::errors::ParquetError;

pub(super) use self::read::read;
pub(super) use self::write::write;

fn refusal(cause: impl ToString) -> ParquetError {
    ParquetError::General(cause.to_string())
}
