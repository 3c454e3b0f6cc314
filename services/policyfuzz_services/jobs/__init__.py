"""Every operation other than a campaign: a spec in, progress, a result out."""
