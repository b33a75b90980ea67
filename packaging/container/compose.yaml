# A web site as an onion service. docs/guide/containers.md says how to make ./keys.
name: onion-site

services:
  tearless:
    build:
      context: ../..
      dockerfile: packaging/container/Dockerfile
    image: tearless
    pull_policy: never
    restart: unless-stopped
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    networks: [outside, inside]
    volumes:
      - {type: bind, source: ./keys, target: /keys, read_only: true, bind: {create_host_path: false}}
      - ./torrc.d:/etc/tearless/torrc.d:ro
      # The guards are here. A new volume means new guards, each of which may be hostile.
      - state:/var/lib/tearless

  # Put your own server here. It must listen on port 8080, and publish no port.
  site:
    image: nginxinc/nginx-unprivileged:stable
    restart: unless-stopped
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    networks:
      inside: {ipv4_address: 172.30.80.130}
    volumes:
      - ./www:/usr/share/nginx/html:ro

networks:
  outside:
  # It has no route out, so the site cannot give its address away by making a connection.
  inside:
    internal: true
    ipam:
      config:
        - {subnet: 172.30.80.0/24, ip_range: 172.30.80.0/25}

volumes:
  state:
