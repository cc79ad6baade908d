"""The parts of report.py. Each imports only from those before it:

terminal      warnings, errors, and text that is safe to print
runs          one run's folder, read
methods       which runs are seeds of one method, and what its row is called
comparing     whether the runs' scores can be compared
significance  the interval and the p of a difference
columns       which scores the table shows, and the test rows behind each
cells         means over seeds, the best of a column, and differences
tables        the table as Markdown, LaTeX or CSV
curves        what the figure shows
figure        how it looks
"""
