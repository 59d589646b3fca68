//! From SQL text to expressions, and back.

mod dialect;
mod display;
mod lower;

use arrow::compute::SortOptions;
use millrun_engine::{Error, Result};
use sqlparser::keywords::Keyword;
use sqlparser::parser::{Parser, ParserError};
use sqlparser::tokenizer::{Token, Tokenizer};

use super::{Expr, Item, Named, OrderKey, rows::excerpt};
use dialect::Expressions;
use lower::Lowering;

/// How deeply an expression may nest. A chain of `and` or of `or` is one level, and so is an `in` list.
pub const MAX_DEPTH: usize = 256;

/// How many tokens (names, values, operators and commas) one text may hold.
pub const MAX_TOKENS: usize = 200_000;

/// Stack for each level that the parser may descend; its frames are this large in unoptimized builds.
const STACK_PER_LEVEL: usize = 512 << 10;

type Parsed<T> = Result<T, ParserError>;

/// Parses one expression.
pub fn parse(text: &str) -> Result<Expr> {
    read(text, |reader| reader.expr())
}

/// Parses a list such as `sum(v) as total, count(*)`.
pub fn parse_named(text: &str) -> Result<Vec<Named>> {
    read(text, |reader| reader.list(Reader::named))
}

/// Parses a select list, which may hold `*`.
pub fn parse_items(text: &str) -> Result<Vec<Item>> {
    read(text, |reader| reader.list(Reader::item))
}

/// Parses a sort order such as `day, amount desc nulls first`.
pub fn parse_order(text: &str) -> Result<Vec<OrderKey>> {
    read(text, |reader| reader.list(Reader::order_key))
}

fn read<T>(text: &str, rule: impl FnOnce(&mut Reader) -> Parsed<T>) -> Result<T> {
    let refusal = |error: ParserError| {
        let cause = match error {
            ParserError::TokenizerError(cause) | ParserError::ParserError(cause) => cause,
            ParserError::RecursionLimitExceeded => format!("it nests more than {MAX_DEPTH} levels deep"),
        };
        let cause = cause.replace("Line: 1, Column:", "character").replace("found: EOF", "found the end");
        let cause = cause.replace("Expected:", "expected").replace("found:", "found");
        Error::Usage(format!("can't parse `{}`: {}", excerpt(text), excerpt(&cause)))
    };
    let tokens = Tokenizer::new(&Expressions, text).tokenize_with_location().map_err(|error| refusal(error.into()))?;
    let count = tokens.iter().filter(|token| !matches!(token.token, Token::Whitespace(_))).count();
    if count > MAX_TOKENS {
        return Err(refusal(ParserError::ParserError(format!("it has more than {MAX_TOKENS} tokens"))));
    }
    let work = || {
        let parser = Parser::new(&Expressions).with_recursion_limit(MAX_DEPTH).with_tokens_with_locations(tokens);
        let mut reader = Reader { parser, lowering: Lowering::default() };
        let parsed = rule(&mut reader)?;
        match reader.parser.peek_token_ref() {
            next if next.token == Token::EOF => Ok(parsed),
            next => reader.parser.expected_ref("an operator or the end", next),
        }
    };
    // The parser recurses, and so does dropping its tree: it gets a stack that is sure to hold both.
    stacker::grow((count.min(MAX_DEPTH) + 2) * STACK_PER_LEVEL, work).map_err(refusal)
}

struct Reader {
    parser: Parser<'static>,
    lowering: Lowering,
}

impl Reader {
    fn list<T>(&mut self, rule: fn(&mut Reader) -> Parsed<T>) -> Parsed<Vec<T>> {
        let mut items = vec![rule(self)?];
        while self.parser.consume_token(&Token::Comma) {
            items.push(rule(self)?);
        }
        Ok(items)
    }

    fn expr(&mut self) -> Parsed<Expr> {
        self.lowering.lower(&self.parser.parse_expr()?)
    }

    fn named(&mut self) -> Parsed<Named> {
        let expr = self.expr()?;
        if !self.parser.parse_keyword(Keyword::AS) {
            return Ok(expr.into());
        }
        Ok(Named { expr, name: self.parser.parse_identifier()?.value, aliased: true })
    }

    fn item(&mut self) -> Parsed<Item> {
        if self.parser.consume_token(&Token::Mul) { Ok(Item::All) } else { self.named().map(Item::One) }
    }

    fn order_key(&mut self) -> Parsed<OrderKey> {
        let expr = self.expr()?;
        let descending = self.parser.parse_one_of_keywords(&[Keyword::ASC, Keyword::DESC]) == Some(Keyword::DESC);
        let nulls_first = self.parser.parse_keyword(Keyword::NULLS)
            && self.parser.expect_one_of_keywords(&[Keyword::FIRST, Keyword::LAST])? == Keyword::FIRST;
        Ok(OrderKey { expr, options: SortOptions { descending, nulls_first } })
    }
}
