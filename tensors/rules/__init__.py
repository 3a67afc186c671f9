"""Pure rules from operand specs to a result. Each error names the op and the values at fault."""
