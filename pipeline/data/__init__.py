"""Reads prompts, orders them and turns them into token ids."""
