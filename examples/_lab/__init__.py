"""The parts of lab.py.

grammar   rows made by a program, for a lab with no download
rows      reading rows, and splitting them into the lab's files
models    the tokenizer and the untrained models
running   calling a script, and reading the scores that it leaves
table     the methods side by side
exposure  a second table, of how far a student strays on its own answers
pictures  what the students' distributions and answers look like
"""
