//! The types of keys and values, and how they lie in Arrow columns.

use std::borrow::Cow;
use std::cmp::Reverse;
use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, BinaryViewArray, BooleanArray, BooleanBuilder, Float32Array, Float64Array, Int32Array, Int64Array,
    StringViewArray,
};
use arrow::buffer::ScalarBuffer;
use arrow::datatypes::{BinaryViewType, DataType, StringViewType};
use millrun_engine::{Error, Result};
use millrun_operators::views::ViewBuilder;

/// A type of key or value: `()`, `bool`, `i32`, `i64`, `f32`, `f64`, `String`, `Vec<u8>`, a tuple of up to six of
/// them, or one in [`Reverse`], which sorts backwards.
///
/// Mappers and reducers see it as its [`Datum::Ref`], so strings are neither copied nor allocated.
pub trait Datum: Emit<Datum = Self> + Clone + Default + Send + Sync + 'static {
    /// The borrowed form: `&str` for `String`, `&[u8]` for `Vec<u8>`, and itself for a number.
    type Ref<'a>: Copy;
    #[doc(hidden)]
    type Builder: Default + Send;
    #[doc(hidden)]
    type Reader: Send;

    /// An owned copy.
    fn own(value: Self::Ref<'_>) -> Self;

    /// Adds the type of each of its columns, and whether that sorts backwards.
    #[doc(hidden)]
    fn columns(backwards: bool, columns: &mut Vec<(DataType, bool)>);
    /// The bytes that it holds outside itself.
    #[doc(hidden)]
    fn heap_bytes(value: Self::Ref<'_>) -> usize;
    #[doc(hidden)]
    fn append(builder: &mut Self::Builder, value: Self::Ref<'_>);
    #[doc(hidden)]
    fn finish(builder: &mut Self::Builder, columns: &mut Vec<ArrayRef>);
    #[doc(hidden)]
    fn reader(columns: &mut std::slice::Iter<'_, ArrayRef>) -> Result<Self::Reader>;
    #[doc(hidden)]
    fn read(reader: &Self::Reader, row: usize) -> Self::Ref<'_>;
}

/// Anything that can be emitted as a [`Datum`]: itself, a reference, or a tuple of those.
pub trait Emit {
    /// What it is emitted as.
    type Datum: Datum;

    /// It, in that type's borrowed form.
    fn as_datum(&self) -> <Self::Datum as Datum>::Ref<'_>;
}

/// The type of each column of `T`, and whether that sorts backwards.
pub(crate) fn columns_of<T: Datum>() -> Vec<(DataType, bool)> {
    let mut columns = Vec::new();
    T::columns(false, &mut columns);
    columns
}

/// `values` as columns.
pub(crate) fn to_columns<T: Emit>(values: impl IntoIterator<Item = T>) -> Vec<ArrayRef> {
    let (mut builder, mut columns) = (Default::default(), Vec::new());
    values.into_iter().for_each(|value| T::Datum::append(&mut builder, value.as_datum()));
    T::Datum::finish(&mut builder, &mut columns);
    columns
}

fn next_column<A: Array + Clone + 'static>(columns: &mut std::slice::Iter<'_, ArrayRef>) -> Result<A> {
    let column = columns.next().and_then(|column| column.as_any().downcast_ref::<A>());
    column.cloned().ok_or_else(|| Error::Data("a batch does not have the columns of its records' type".into()))
}

impl<T: Emit + ?Sized> Emit for &T {
    type Datum = T::Datum;

    #[inline]
    fn as_datum(&self) -> <T::Datum as Datum>::Ref<'_> {
        T::as_datum(self)
    }
}

macro_rules! emit_as {
    ($datum:ty: $($source:ty),+ => |$this:ident| $borrow:expr) => {$(
        impl Emit for $source {
            type Datum = $datum;

            #[inline]
            fn as_datum(&self) -> <$datum as Datum>::Ref<'_> {
                let $this = self;
                $borrow
            }
        }
    )+};
}

emit_as!(String: String, str, Cow<'_, str> => |text| text);
emit_as!(Vec<u8>: Vec<u8>, [u8] => |bytes| bytes);
emit_as!(bool: bool => |flag| *flag);

macro_rules! numbers {
    ($($number:ty, $data_type:ident, $array:ty;)+) => {$(
        emit_as!($number: $number => |number| *number);

        impl Datum for $number {
            type Ref<'a> = $number;
            type Builder = Vec<$number>;
            type Reader = ScalarBuffer<$number>;

            #[inline]
            fn own(value: $number) -> $number {
                value
            }
            fn columns(backwards: bool, columns: &mut Vec<(DataType, bool)>) {
                columns.push((DataType::$data_type, backwards));
            }
            #[inline]
            fn heap_bytes(_: $number) -> usize {
                0
            }
            #[inline]
            fn append(builder: &mut Vec<$number>, value: $number) {
                builder.push(value);
            }
            fn finish(builder: &mut Vec<$number>, columns: &mut Vec<ArrayRef>) {
                let next = Vec::with_capacity(builder.len());
                columns.push(Arc::new(<$array>::from(std::mem::replace(builder, next))));
            }
            fn reader(columns: &mut std::slice::Iter<'_, ArrayRef>) -> Result<Self::Reader> {
                Ok(next_column::<$array>(columns)?.values().clone())
            }
            #[inline]
            fn read(reader: &Self::Reader, row: usize) -> $number {
                reader[row]
            }
        }
    )+};
}

numbers! {
    i32, Int32, Int32Array;
    i64, Int64, Int64Array;
    f32, Float32, Float32Array;
    f64, Float64, Float64Array;
}

macro_rules! built {
    ($($owned:ty, $borrowed:ty, $data_type:ident, $builder:ty, $array:ty, $heap_bytes:expr;)+) => {$(
        impl Datum for $owned {
            type Ref<'a> = $borrowed;
            type Builder = $builder;
            type Reader = $array;

            #[inline]
            fn own(value: Self::Ref<'_>) -> Self {
                value.into()
            }
            fn columns(backwards: bool, columns: &mut Vec<(DataType, bool)>) {
                columns.push((DataType::$data_type, backwards));
            }
            #[inline]
            fn heap_bytes(value: Self::Ref<'_>) -> usize {
                $heap_bytes(value)
            }
            #[inline]
            fn append(builder: &mut $builder, value: Self::Ref<'_>) {
                builder.append_value(value);
            }
            fn finish(builder: &mut $builder, columns: &mut Vec<ArrayRef>) {
                columns.push(Arc::new(builder.finish()));
            }
            fn reader(columns: &mut std::slice::Iter<'_, ArrayRef>) -> Result<$array> {
                next_column(columns)
            }
            #[inline]
            fn read(reader: &$array, row: usize) -> Self::Ref<'_> {
                reader.value(row)
            }
        }
    )+};
}

built! {
    bool, bool, Boolean, BooleanBuilder, BooleanArray, |_| 0;
    String, &'a str, Utf8View, ViewBuilder<StringViewType>, StringViewArray, str::len;
    Vec<u8>, &'a [u8], BinaryView, ViewBuilder<BinaryViewType>, BinaryViewArray, <[u8]>::len;
}

macro_rules! tuples {
    ($(($($item:ident $index:tt),*))+) => {$(
        #[allow(clippy::unused_unit)]
        impl<$($item: Emit),*> Emit for ($($item,)*) {
            type Datum = ($($item::Datum,)*);

            #[inline]
            fn as_datum(&self) -> <Self::Datum as Datum>::Ref<'_> {
                ($(self.$index.as_datum(),)*)
            }
        }

        #[allow(unused_variables, clippy::unused_unit)]
        impl<$($item: Datum),*> Datum for ($($item,)*) {
            type Ref<'a> = ($($item::Ref<'a>,)*);
            type Builder = ($($item::Builder,)*);
            type Reader = ($($item::Reader,)*);

            #[inline]
            fn own(value: Self::Ref<'_>) -> Self {
                ($($item::own(value.$index),)*)
            }
            fn columns(backwards: bool, columns: &mut Vec<(DataType, bool)>) {
                $($item::columns(backwards, columns);)*
            }
            #[inline]
            fn heap_bytes(value: Self::Ref<'_>) -> usize {
                0 $(+ $item::heap_bytes(value.$index))*
            }
            #[inline]
            fn append(builder: &mut Self::Builder, value: Self::Ref<'_>) {
                $($item::append(&mut builder.$index, value.$index);)*
            }
            fn finish(builder: &mut Self::Builder, columns: &mut Vec<ArrayRef>) {
                $($item::finish(&mut builder.$index, columns);)*
            }
            fn reader(columns: &mut std::slice::Iter<'_, ArrayRef>) -> Result<Self::Reader> {
                Ok(($($item::reader(columns)?,)*))
            }
            #[inline]
            fn read(reader: &Self::Reader, row: usize) -> Self::Ref<'_> {
                ($($item::read(&reader.$index, row),)*)
            }
        }
    )+};
}

tuples! {
    ()
    (A 0)
    (A 0, B 1)
    (A 0, B 1, C 2)
    (A 0, B 1, C 2, D 3)
    (A 0, B 1, C 2, D 3, E 4)
    (A 0, B 1, C 2, D 3, E 4, F 5)
}

impl<T: Emit> Emit for Reverse<T> {
    type Datum = Reverse<T::Datum>;

    #[inline]
    fn as_datum(&self) -> Reverse<<T::Datum as Datum>::Ref<'_>> {
        Reverse(self.0.as_datum())
    }
}

impl<T: Datum> Datum for Reverse<T> {
    type Ref<'a> = Reverse<T::Ref<'a>>;
    type Builder = T::Builder;
    type Reader = T::Reader;

    fn own(value: Self::Ref<'_>) -> Self {
        Reverse(T::own(value.0))
    }
    fn columns(backwards: bool, columns: &mut Vec<(DataType, bool)>) {
        T::columns(!backwards, columns);
    }
    fn heap_bytes(value: Self::Ref<'_>) -> usize {
        T::heap_bytes(value.0)
    }
    fn append(builder: &mut T::Builder, value: Self::Ref<'_>) {
        T::append(builder, value.0);
    }
    fn finish(builder: &mut T::Builder, columns: &mut Vec<ArrayRef>) {
        T::finish(builder, columns);
    }
    fn reader(columns: &mut std::slice::Iter<'_, ArrayRef>) -> Result<T::Reader> {
        T::reader(columns)
    }
    fn read(reader: &T::Reader, row: usize) -> Self::Ref<'_> {
        Reverse(T::read(reader, row))
    }
}
