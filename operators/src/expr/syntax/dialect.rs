//! The SQL dialect: DuckDB's operators, with almost every keyword free to name a column.

use std::any::TypeId;

use sqlparser::ast::{Expr, UnaryOperator};
use sqlparser::dialect::{Dialect, DuckDbDialect, Precedence};
use sqlparser::keywords::Keyword;
use sqlparser::parser::Parser;
use sqlparser::tokenizer::Token;

use super::Parsed;

/// The words that start an expression, and so name a column only in quotes.
pub(super) const RESERVED: [&str; 5] = ["case", "false", "not", "null", "true"];

#[derive(Debug)]
pub(super) struct Expressions;

impl Expressions {
    /// `^` binds more tightly than `*`, and less tightly than a sign.
    fn power_precedence(&self) -> u8 {
        self.prec_value(Precedence::AtTz) + 1
    }
}

impl Dialect for Expressions {
    fn dialect(&self) -> TypeId {
        TypeId::of::<DuckDbDialect>()
    }

    fn is_identifier_start(&self, c: char) -> bool {
        c.is_alphabetic() || c == '_'
    }

    fn is_identifier_part(&self, c: char) -> bool {
        c.is_alphanumeric() || c == '_' || c == '$' || unicode_normalization::char::is_combining_mark(c)
    }

    fn parse_prefix(&self, parser: &mut Parser) -> Option<Parsed<Expr>> {
        match (&parser.peek_token_ref().token, &parser.peek_nth_token_ref(1).token) {
            (Token::Minus, _) => {
                parser.advance_token();
                let operand = parser.parse_subexpr(self.power_precedence());
                Some(operand.map(|operand| Expr::UnaryOp { op: UnaryOperator::Minus, expr: Box::new(operand) }))
            }
            (_, Token::LParen | Token::SingleQuotedString(_)) => None,
            (Token::Word(word), Token::Number(..)) if word.keyword == Keyword::INTERVAL => None,
            (Token::Word(word), _) if !RESERVED.iter().any(|reserved| word.value.eq_ignore_ascii_case(reserved)) => {
                Some(parser.parse_identifier().map(Expr::Identifier))
            }
            _ => None,
        }
    }

    fn get_next_precedence(&self, parser: &Parser) -> Option<Parsed<u8>> {
        match parser.peek_token_ref().token {
            Token::StringConcat => Some(Ok(self.prec_value(Precedence::PgOther))),
            Token::Caret => Some(Ok(self.power_precedence())),
            _ => None,
        }
    }

    fn is_reserved_for_identifier(&self, keyword: Keyword) -> bool {
        // Without this, a mistake inside these forms is reported as one after a column of that name.
        matches!(keyword, Keyword::CASE | Keyword::NOT | Keyword::CAST | Keyword::TRY_CAST | Keyword::INTERVAL)
    }

    fn supports_filter_during_aggregation(&self) -> bool {
        true
    }

    fn supports_comma_separated_trim(&self) -> bool {
        true
    }

    fn supports_numeric_literal_underscores(&self) -> bool {
        true
    }

    fn allow_extract_custom(&self) -> bool {
        true
    }

    fn allow_extract_single_quotes(&self) -> bool {
        true
    }
}
