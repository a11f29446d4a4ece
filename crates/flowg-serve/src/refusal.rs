//! Errors in the form of OpenAI's API.

use axum::http::StatusCode;
use axum::http::header::{CONTENT_TYPE, RETRY_AFTER};
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};

pub(crate) struct Refusal {
    status: StatusCode,
    message: String,
    /// The field of the request that is at fault.
    param: Option<String>,
    /// Whether the prompt is longer than the context, which clients tell by a code.
    is_too_long: bool,
}

pub(crate) type Checked<T> = Result<T, Refusal>;

pub(crate) fn json(body: &Value) -> Response {
    ([(CONTENT_TYPE, "application/json")], body.to_string()).into_response()
}

impl Refusal {
    pub(crate) fn new(status: StatusCode, message: impl ToString) -> Self {
        Self { status, message: message.to_string(), param: None, is_too_long: false }
    }

    pub(crate) fn bad(message: impl ToString) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }

    pub(crate) fn failed(message: impl ToString) -> Self {
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, message)
    }

    /// A 400 whose message starts with the name of a field.
    pub(crate) fn of_field(name: &str, fault: impl std::fmt::Display) -> Self {
        let name = format!("{name:.100}");
        Self { param: Some(name.clone()), ..Self::bad(format!("{name:?} {fault}")) }
    }

    pub(crate) fn body(&self) -> Value {
        let (kind, code) = match self.status {
            StatusCode::UNAUTHORIZED => ("authentication_error", Some("invalid_api_key")),
            StatusCode::TOO_MANY_REQUESTS => ("rate_limit_error", Some("rate_limit_exceeded")),
            status if status.is_server_error() => ("server_error", None),
            _ => ("invalid_request_error", self.is_too_long.then_some("context_length_exceeded")),
        };
        json!({"error": {"message": self.message, "type": kind, "param": self.param, "code": code}})
    }
}

impl From<flowg_llm::Error> for Refusal {
    fn from(cause: flowg_llm::Error) -> Self {
        Self { is_too_long: matches!(cause, flowg_llm::Error::TooLong { .. }), ..Self::bad(cause) }
    }
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        let retry = (self.status == StatusCode::TOO_MANY_REQUESTS).then_some([(RETRY_AFTER, "1")]);
        (self.status, retry, json(&self.body())).into_response()
    }
}
