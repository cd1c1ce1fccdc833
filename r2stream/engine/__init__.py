"""From batches of records to windows: fields, panes, the label join and the run loop."""
