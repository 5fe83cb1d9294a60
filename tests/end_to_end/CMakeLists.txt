muster_pytest(test_*.py)
