//! Rhai's errors and positions in the user's terms.

use rhai::{EvalAltResult, ParseErrorType, Position};

use crate::error::{Diagnostic, excerpt};

pub fn at(file: &str, position: Position, message: String) -> Diagnostic {
    let position = position.line().map(|line| (line, position.position().unwrap_or(1)));
    Diagnostic { file: file.into(), position, message }
}

/// Where and why a script failed, without the values involved, which may come from a prompt.
pub fn describe(file: &str, error: &EvalAltResult) -> Diagnostic {
    use EvalAltResult::*;
    let (mut file, mut error) = (file, error);
    let mut position = error.position();
    while let ErrorInFunctionCall(_, source, inner, _) = error {
        if !inner.position().is_none() {
            (file, position) = (if source.is_empty() { file } else { source }, inner.position());
        }
        error = inner;
    }
    let message = match error {
        ErrorTooManyOperations(_) | ErrorTerminated(..) => "the script ran past its budget".into(),
        ErrorStackOverflow(_) => "calls are nested too deep".into(),
        ErrorArithmetic(message, _) => message.split([':', '\'']).next().unwrap_or_default().trim().into(),
        ErrorMismatchDataType(_, found, _) if found.contains("Vector<bool>") || found == "Mask" => {
            "a mask has a value for each target; join masks as `(a) & (b)` or `(a) | (b)`, and test one with `any` or `all`".into()
        }
        ErrorIndexNotFound(..) => "no such index".into(),
        ErrorRuntime(value, _) if !value.is_string() => format!("threw a value of type {}", value.type_name()),
        ErrorRuntime(value, _) => excerpt(&value.to_string()).escape_debug().to_string(),
        ErrorParsing(ParseErrorType::VariableUndefined(name), _) => {
            format!("there is no variable `{name}` here; a function or closure sees only its own, and the constants")
        }
        ErrorParsing(kind, _) => kind.to_string(),
        other => other.to_string().split(" (line ").next().unwrap_or_default().into(),
    };
    at(file, position, message)
}
