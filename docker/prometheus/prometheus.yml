global:
  scrape_interval: 5s

scrape_configs:
  - job_name: motet
    # Every motet server of the Compose project answers to this name.
    dns_sd_configs:
      - {names: [replica], type: A, port: 8000, refresh_interval: 5s}
    # For servers elsewhere, put a file beside this one: [{"targets": ["host:8000"]}]
    file_sd_configs:
      - files: ["*.json"]
