//! The typed graph IR of flowg: builder, verifier, text form, file format and reference interpreter.
