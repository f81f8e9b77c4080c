"""What came of jobs: lists, comparisons, links to their charts, and exports."""
