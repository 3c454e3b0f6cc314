"""Every sentence, table, plot and page that is made for a person."""
