"""Pure rules, from facts about processes to verdicts."""
