"""Grammars as data: their rules, their EBNF, and a parser that holds a reply to them exactly."""
