journal: postgresql://covey:${POSTGRES_PASSWORD}@postgres/covey
engine: temporal://temporal:7233
